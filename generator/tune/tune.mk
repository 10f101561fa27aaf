# Timing the model's shortlist on a GPU. See docs/guide/measuring.md.
.PHONY: shortlist tune

shortlist: site
	$(RUN) -m generator.tune.prepare $(CHOICES)

tune: shortlist $(VENV)/.cuda12
	$(RUN) -m generator.tune
