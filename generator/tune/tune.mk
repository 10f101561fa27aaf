# Timing the model's shortlist on a GPU. See docs/tuning.md.
.PHONY: shortlist tune

shortlist: site
	$(RUN) -m generator.tune.prepare $(CHOICES)

tune: shortlist
	$(RUN) -m generator.tune
