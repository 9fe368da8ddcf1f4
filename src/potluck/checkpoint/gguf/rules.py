"""Where the `gguf` package's table of names does not say enough: parameters that it lacks, or that are rearranged."""

from dataclasses import dataclass

from potluck.checkpoint.gguf import arrangements as ways
from potluck.checkpoint.gguf.arrangements import Arrangement
from potluck.checkpoint.gguf.features.qwen4 import HASHES

AS_IS = Arrangement()


@dataclass(frozen=True)
class Rule:
    names: str = ""  # of the GGUF tensors within a layer, with spaces between. If there are none, the table has it.
    arrangement: Arrangement = AS_IS
    whole: str = ""  # some files have the parameter as it is, under this name
    is_outside: bool = False  # whether GGUF has it outside the layers, though the model does not


Rules = dict[str, Rule]  # by the end of a parameter's name. The last that fits applies.
_GATE_UP_EXPERTS = "ffn_gate_exps.weight ffn_up_exps.weight"

COMMON: Rules = {
    "lm_head.weight": Rule("output.weight"),
    ".experts.gate_up_proj": Rule(_GATE_UP_EXPERTS, ways.Stacked(), whole="ffn_gate_up_exps.weight"),
    ".experts.up_proj": Rule("ffn_up_exps.weight"),
    ".experts.down_proj": Rule("ffn_down_exps.weight", ways.Stacked(1)),
    ".router.weight": Rule("ffn_gate_inp.weight"),
    ".e_score_correction_bias": Rule("exp_probs_b.bias"),
    ".expert_bias": Rule("exp_probs_b.bias"),
    ".kv_b_proj.k_b.weight": Rule("attn_k_b.weight", ways.ByHead()),
    ".kv_b_proj.v_b.weight": Rule("attn_v_b.weight", ways.ByHead()),
    ".dt_bias": Rule("ssm_dt.bias"),
    ".A_log": Rule("ssm_a", ways.Vector(is_decay=True)),
    ".conv1d.weight": Rule("", ways.Convolution()),
    ".conv.conv.weight": Rule("", ways.Convolution()),
}
PAIRED: Rules = {f".{part}_proj.{kind}": Rule("", ways.Paired()) for part in "qk" for kind in ("weight", "bias")}
PLUS_ONE: Rules = {"norm.weight": Rule("", ways.PlusOne()), ".linear_attn.norm.weight": Rule()}
TRANSPOSED_EXPERTS: Rules = {
    ".experts.gate_up_proj": Rule(_GATE_UP_EXPERTS, ways.Stacked(2, transposed=True)),
    ".experts.down_proj": Rule("ffn_down_exps.weight", ways.Stacked(1, transposed=True)),
}
GPT_OSS: Rules = TRANSPOSED_EXPERTS | {
    ".experts.gate_up_proj": Rule(_GATE_UP_EXPERTS, ways.Interleaved()),
    ".experts.gate_up_proj_bias": Rule("ffn_gate_exps.bias ffn_up_exps.bias", ways.Interleaved()),
    ".experts.down_proj_bias": Rule("ffn_down_exps.bias"),
}
SHARED_MLP: Rules = {
    ".shared_mlp.input_linear.weight": Rule("ffn_gate_shexp.weight ffn_up_shexp.weight", ways.Stacked())
}
ONLY_MLP: Rules = {
    ".shared_mlp.input_linear.weight": Rule("ffn_gate.weight ffn_up.weight", ways.Stacked()),
    ".shared_mlp.output_linear.weight": Rule("ffn_down.weight"),
}
MAMBA: Rules = {
    ".A_log": Rule("ssm_a", ways.Vector(is_decay=True, is_column=True)),
    ".D": Rule("ssm_d", ways.Vector(is_column=True)),
    ".mamba.norm.weight": Rule("", ways.GroupedNorm()),
    ".mixer.norm.weight": Rule("", ways.GroupedNorm()),
}
QWEN3_NEXT: Rules = PLUS_ONE | {
    ".in_proj_qkvz.weight": Rule("attn_qkv.weight attn_gate.weight", ways.ByKeyHead(), whole="ssm_in.weight")
}
QWEN3_5: Rules = PLUS_ONE | {
    ".in_proj_qkv.weight": Rule("", ways.ValueHeads(AS_IS, is_matrix=True, after_keys=True)),
    **{f".in_proj_{part}.weight": Rule("", ways.ValueHeads(AS_IS, is_matrix=True)) for part in "zab"},
    ".out_proj.weight": Rule("", ways.ValueHeads(AS_IS, is_matrix=True, of_columns=True)),
    ".conv1d.weight": Rule("", ways.ValueHeads(ways.Convolution(), after_keys=True)),
    ".dt_bias": Rule("ssm_dt.bias", ways.ValueHeads(AS_IS)),
    ".A_log": Rule("ssm_a", ways.ValueHeads(ways.Vector(is_decay=True))),
}
_MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
_MIXING = {"input_mix_weight_down": "down", "input_mix_weight_up": "up", "block_inject_weight": "inject"}
QWEN4: Rules = QWEN3_5 | {
    **{f".{own}.hc_norm.weight": Rule(f"{part}_norm.weight", ways.PlusOne()) for own, part in _MIXERS.items()},
    **{
        f".{own}.{inner}.weight": Rule(f"{part}_{end}.weight")
        for own, part in _MIXERS.items()
        for inner, end in _MIXING.items()
    },
    **{f".indexer.{one}_layernorm.weight": Rule(f"indexer.{one}_norm.weight", ways.PlusOne()) for one in "qk"},
    ".index_qk_proj.weight": Rule("indexer.q_proj.weight indexer.k_proj.weight", ways.QueriesAndKey()),
    **{f".ple.{one}_proj.weight": Rule(f"ple_{one}.weight") for one in ("key", "value")},
    **{f".ple.norm_{one}.weight": Rule(f"ple_norm_{one}.weight", ways.PlusOne()) for one in ("key", "query", "conv")},
    ".ple.conv1d.weight": Rule("ple_conv1d.weight", ways.Convolution()),
    ".ngram_embedding.weight": Rule("per_layer_token_embd.weight", is_outside=True),
    **{f".{name}": Rule("", ways.InConfig(name)) for name in HASHES},
}
KIMI_LINEAR: Rules = {
    ".conv1d.weight": Rule(" ".join(f"ssm_conv1d_{part}.weight" for part in "qkv"), ways.ThreeConvolutions()),
    ".f_a_proj.weight": Rule("ssm_f_a.weight"),
    ".f_b_proj.weight": Rule("ssm_f_b.weight"),
}
GEMMA3N: Rules = {
    ".embed_tokens_per_layer.weight": Rule("", ways.RowForEveryToken()),
    **{f".altup_projections.{n}.weight": Rule("altup_proj.weight", ways.Item(n, 3)) for n in range(3)},
    **{f".altup_unembed_projections.{n}.weight": Rule("altup_unembd_proj.weight", ways.Item(n, 3)) for n in range(3)},
}
GEMMA4: Rules = {
    ".embed_tokens_per_layer.weight": Rule("", ways.RowForEveryToken()),
    ".router.scale": Rule("ffn_gate_inp.scale"),
    ".router.per_expert_scale": Rule("ffn_down_exps.scale"),
}
MINIMAX_M3: Rules = PLUS_ONE | {
    ".mlp.gate_up_proj.weight": Rule("ffn_gate.weight ffn_up.weight", ways.Stacked()),
    ".shared_experts.gate_up_proj.weight": Rule("ffn_gate_shexp.weight ffn_up_shexp.weight", ways.Stacked()),
    **{f".self_attn.{part}_norm.weight": Rule(f"attn_{part}_norm.weight", ways.PlusOne()) for part in "qk"},
    **{f".indexer.{part}_norm.weight": Rule(f"indexer.{part}_norm.weight", ways.PlusOne()) for part in "qk"},
    **{f".{part}_proj.weight": Rule(f"attn_{part}.weight") for part in "kv"},
    **{f".indexer.{part}_proj.weight": Rule(f"indexer.{part}_proj.weight") for part in "qk"},
}
_COMPRESSOR = {"kv_proj.weight": "kv", "gate_proj.weight": "gate", "kv_norm.weight": "norm", "position_bias": "ape"}
_STREAMS: Rules = {
    own + end: Rule(f"{part}_{end}.weight")
    for own, part in {".attn_hc.": "hc_attn", ".ffn_hc.": "hc_ffn", ".hc_head.hc_": "output_hc"}.items()
    for end in ("fn", "base", "scale")
}
GLM5_NEXT: Rules = {
    **KIMI_LINEAR,
    **_STREAMS,
    ".indexer.wq_b.weight": Rule("indexer.attn_q_b.weight"),
    ".indexer.wk.weight": Rule("indexer.attn_k.weight"),
    ".indexer.weights_proj.weight": Rule("indexer.proj.weight"),
    **{f".indexer.k_norm.{kind}": Rule(f"indexer.k_norm.{kind}") for kind in ("weight", "bias")},
    **{f".index_kpool_compress_{part}": Rule(f"indexer_compressor_{part}.weight") for part in ("ape", "gate")},
}
DEEPSEEK4: Rules = {
    ".sinks": Rule("attn_sinks.weight"),
    ".q_a_norm.weight": Rule("attn_q_a_norm.weight"),
    ".self_attn.kv_proj.weight": Rule("attn_kv.weight"),
    ".self_attn.kv_norm.weight": Rule("attn_kv_a_norm.weight"),
    ".o_a_proj.weight": Rule("attn_output_a.weight"),
    ".o_b_proj.weight": Rule("attn_output_b.weight"),
    ".indexer.q_b_proj.weight": Rule("indexer.attn_q_b.weight"),
    ".weights_proj.weight": Rule("indexer.proj.weight"),
    ".tid2eid": Rule("ffn_gate_tid2eid.weight"),
    **{f".compressor.{own}": Rule(f"attn_compressor_{part}.weight") for own, part in _COMPRESSOR.items()},
    **{f".indexer.{own}": Rule(f"indexer_compressor_{part}.weight") for own, part in _COMPRESSOR.items()},
    **_STREAMS,
}

# Tensors that a converter may have merged, and those whose rows they hold.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
