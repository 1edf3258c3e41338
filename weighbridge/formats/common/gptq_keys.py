"""The keys of GPTQ and AWQ configs. The same tools write both formats, and give them the same keys."""

from weighbridge.formats.common.settings import KnownKeys

_LAYOUT = KnownKeys(
    """bits group_size sym desc_act format checkpoint_format is_marlin_format pack_dtype method lm_head
    data_type=int act_bits=16 act_bits=32"""
)
# How the codes were chosen, and which kernel a loader should prefer. No weight's meaning depends on these.
TOOL_RECORDS = KnownKeys(
    # AutoGPTQ and GPTQModel
    """meta damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse
    fallback failsafe foem gptaq v2 v2_alpha hessian smooth smoother model_name_or_path model_file_base_name
    """
    # transformers and Optimum
    """tokenizer dataset backend batch_size pad_token_id model_seqlen max_input_length cache_block_outputs
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize use_cuda_fp16
    use_exllama disable_exllama disable_exllamav2 exllama_version exllama_config.version
    exllama_config.max_input_len exllama_config.max_batch_size do_fuse fuse_max_seq_len modules_to_fuse
    """
    # AutoRound
    """provider autoround_version amp iters lr minmax_lr nsamples n_samples seqlen seed nblocks train_bs
    gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input use_quant_input enable_alg_ext disable_opt_rtn scale_dtype to_quant_block_names
    quant_block_list"""
)
GPTQ_KEYS = _LAYOUT | TOOL_RECORDS | (_LAYOUT | TOOL_RECORDS).under("dynamic.*")
