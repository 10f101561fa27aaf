# `make test-quick`: a little of everything, for daily work. It needs no peer and no framework.
QUICK_TESTS := \
	emulator/driver/test_launches.py \
	emulator/engine/test_deadlocks.py \
	emulator/engine/test_pipelines.py \
	emulator/engine/test_races.py \
	generator/compile/test_compaction.py \
	generator/compile/test_compiler.py::test_only_what_changed_is_compiled_again \
	generator/compile/test_render.py \
	generator/select/test_tuner.py::test_a_compromise_goes_once_specialists_have_joined \
	ops/add/test_add.py::test_random_shapes_strides_and_dtypes \
	ops/attention/test_attention.py::test_nan_outside_the_valid_keys \
	ops/attention/test_attention.py::test_grouped_heads \
	ops/attention/test_varlen.py::test_a_page_outside_the_pool_is_masked \
	ops/conv2d/test_conv2d.py::test_padding_by_name_and_each_form_of_a_pair \
	ops/gated_linear/test_gated_linear.py::test_one_launch_writes_the_result_and_no_more \
	ops/grouped_matmul/test_grouped_matmul.py::test_no_tile_spans_two_experts \
	ops/matmul/test_matmul_errors.py \
	ops/matmul/test_matmul_shapes.py::test_linear \
	ops/matmul/test_matmul_shapes.py::test_random_shapes_strides_and_dtypes \
	ops/grouped_matmul/test_moe.py::test_random_layers_match_float64 \
	ops/rms_norm/test_rms_norm.py::test_a_strided_row_whose_squares_overflow_float16 \
	ops/rope/test_rope.py::test_a_quarter_turn \
	ops/quantized_weight/test_quantized_weight.py::test_the_zeros_of_gptq_and_awq \
	ops/quantize_fp8/test_quantize_fp8.py::test_zeros_and_an_outlier_then_a_product \
	ops/scaled_matmul/test_scaled_matmul.py::test_random_shapes_and_strides \
	ops/tensor_map/test_tensor_map.py::test_im2col_makes_a_convolution \
	ops/topk_routing/test_topk_routing.py::test_rows_with_ties_and_with_nothing_to_choose \
	ops/write_kv_cache/test_write_kv_cache.py::test_a_64_bit_slot_is_not_cut_to_32 \
	runtime/test_calls.py \
	runtime/test_exchange.py \
	runtime/test_graphs.py \
	runtime/test_out.py \
	runtime/test_plans.py \
	runtime/test_streams.py \
	runtime/test_tensor.py

# The runtime's tests use Hopper. ARCHS= chooses what runs beside it.
.PHONY: test-quick
test-quick: site $(VENV)/.test
	$(MAKE) --silent -j$(JOBS) emulator
	$(call list_for_tests,sm_90a $(or $(ARCHS),sm_80))
	$(PYTEST) --quiet -m 'not exhaustive' $(addprefix tests/,$(QUICK_TESTS))
