"""The families that are read and written as GGUF: features for the settings of each, and rules for its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from potluck.checkpoint.gguf import rules
from potluck.checkpoint.gguf.features import attention, gemma, granite, mixtures, qwen4, recurrent, sparse
from potluck.checkpoint.gguf.features.attention import NoWindow, Windows
from potluck.checkpoint.gguf.features.mixtures import SHARED_WIDTH, SIGMOID, SOFTMAX, ExpertWidth, Gating, experts
from potluck.checkpoint.gguf.features.rope import Rope
from potluck.checkpoint.gguf.rules import PAIRED, PLUS_ONE, Rules
from potluck.checkpoint.gguf.settings import Config, Feature, Fixed, Key, Keys, Settings


@dataclass(frozen=True)
class Family:
    """A pair of llama.cpp's architecture and transformers' model type. Of several that fit, the first applies."""

    architecture: str
    model_type: str
    features: tuple[Feature, ...]
    rules: Rules = field(default_factory=dict)
    reads: Callable[[Settings], object] = lambda file: True
    writes: Callable[[Config], object] = lambda config: True
    also: tuple[str, ...] = ()  # model types that are written the same way
    table: str = ""  # the architecture whose names to use, where the `gguf` package does not know this one
    saved_as: Mapping[str, str] = field(default_factory=dict)  # parts of names, as that table has them
    head: bool | None = None  # whether llama.cpp needs a head of its own, or takes none
    wrapper: str = ""  # the model type to build, where transformers has the text model only inside that


def _has_experts(file: Settings) -> bool:
    return bool(file.get("expert_count"))


def _has_softmax(file: Settings) -> bool:
    is_early_glm = file.layers in (47, 48) and file.tensors["token_embd.weight"].shape[0] == 154880
    return (file.get("expert_gating_func") or (SIGMOID if is_early_glm else SOFTMAX)) == SOFTMAX


def _is_granite4(file: Settings) -> bool:
    return not file.get(granite.ROTATES, True)


def _has_mamba(config: Config) -> bool:
    return bool({"mamba", recurrent.LINEAR} & set(config["layer_types"]))


_LLAMA = (Rope(divisors=True), NoWindow())
_MISTRAL3 = (Rope(divisors=True, betas=True, log_multiplier=1), NoWindow())
_QWEN = (Rope(), NoWindow())
_LOCAL_EXPERTS = experts("num_local_experts")
_NORMALISED = Fixed(norm_topk_prob=True)
_PLAIN = mixtures.PlainRouting()
_DELTA_NET = (Rope(partial=True), recurrent.DeltaNet())
_QWEN_EXPERTS = (experts("num_experts"), _PLAIN, ExpertWidth(), Keys(shared_expert_intermediate_size=SHARED_WIDTH))
_QWEN4 = (
    *_DELTA_NET,
    attention.Sections(),
    *_QWEN_EXPERTS,
    qwen4.PooledIndexer(),
    qwen4.Ngrams(),
    Keys(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
    ),
    Fixed(norm_topk_prob=True, output_gate_type="sigmoid"),
)
_ROUTED = (experts("n_routed_experts"), ExpertWidth(), mixtures.DenseLayers())
_V3_EXPERTS = (*_ROUTED, mixtures.Routing(), Gating(SIGMOID))
_LATENT = (attention.Latent(), Rope(betas=True, log_multiplier=0.1), attention.LatentYarn())
_INDEX_HEADS = Keys(index_n_heads="attention.indexer.head_count", index_head_dim="attention.indexer.key_length")
_INDEXER = (_INDEX_HEADS, Keys(index_topk="attention.indexer.top_k"))
_DEEPSEEK4 = (
    Rope(partial=True, betas=True),
    sparse.Compressed(),
    *_INDEXER,
    experts("n_routed_experts"),
    ExpertWidth(),
    Gating(mixtures.SQRT_SOFTPLUS),
    Keys(
        n_shared_experts="expert_shared_count",
        routed_scaling_factor=Key("expert_weights_scale", float),
        norm_topk_prob=Key("expert_weights_norm", bool),
        q_lora_rank="attention.q_lora_rank",
        o_lora_rank="attention.output_lora_rank",
        o_groups="attention.output_group_count",
    ),
    sparse.Streams(),
    mixtures.Clamp(),
)
_MINIMAX = (Rope(partial=True), _LOCAL_EXPERTS, ExpertWidth("intermediate_size"), Gating(SIGMOID))
_MINIMAX_M3 = (
    *_MINIMAX,
    mixtures.DenseLayers(),
    mixtures.SharedWidth(),
    sparse.IndexedLayers(),
    _INDEX_HEADS,
    Keys(
        dense_intermediate_size="feed_forward_length",
        routed_scaling_factor=Key("expert_weights_scale", float, 1),
        index_topk_blocks="attention.indexer.top_k",
        index_block_size="attention.indexer.block_size",
        index_local_blocks="attention.indexer.local_blocks",
    ),
)
_GRANITE = (Rope(divisors=True), granite.Multipliers())
_GRANITE4 = (*_GRANITE, granite.Granite4())
_GRANITE_HYBRID = (
    *_GRANITE4,
    recurrent.WithoutHeads("mamba", "attention"),
    recurrent.Mamba("mamba_n_heads", "mamba_d_head", "mamba_conv_bias"),
    Keys(mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size", mamba_n_groups="ssm.group_count"),
)
_NEMOTRON = (
    recurrent.OneMixerEach(),
    recurrent.Mamba("mamba_num_heads", "mamba_head_dim", "use_conv_bias"),
    Keys(conv_kernel="ssm.conv_kernel", ssm_state_size="ssm.state_size", n_groups="ssm.group_count"),
)
_NEMOTRON_EXPERTS = (
    experts("n_routed_experts"),
    ExpertWidth(),
    mixtures.Routing(),
    Keys(moe_shared_expert_intermediate_size=SHARED_WIDTH, moe_latent_size=Key("moe_latent_size", int, None)),
)
_BACKBONE = {"model.layers.": "backbone.layers."}
_LFM2 = (
    Rope(),
    recurrent.WithoutHeads("conv"),
    Keys(conv_L_cache="shortconv.l_cache", norm_eps=Key(attention.EPSILON, float)),
    Fixed(block_auto_adjust_ff_dim=False),
)
_LLAMA4 = (
    Rope(divisors=True),
    attention.SomeWithoutRope(),
    attention.Chunks(),
    _LOCAL_EXPERTS,
    ExpertWidth("intermediate_size"),
    Keys(intermediate_size_mlp="feed_forward_length", interleave_moe_layer_step="interleave_moe_layer_step"),
)
_DELTA_AND_LATENT = (
    attention.Latent(),
    recurrent.WithoutHeads(recurrent.LINEAR, is_latent=True),
    recurrent.KimiDelta(),
)
_GLM5_NEXT = (
    *_DELTA_AND_LATENT,
    *_V3_EXPERTS,
    *_INDEXER,
    sparse.Streams(),
    mixtures.Clamp(),
    sparse.SharedIndexers(),
    Keys(
        linear_lower_bound=Key("kda.gate_lower_bound", float, None),
        index_kpool="attention.indexer.kpool",
        index_kpool_always_select_tail=Key("attention.indexer.kpool_select_tail", bool, True),
    ),
)
_KIMI_LINEAR = (
    *_DELTA_AND_LATENT,
    experts("num_experts", "num_experts_per_token"),
    ExpertWidth(),
    mixtures.DenseLayers(),
    mixtures.Routing(),
    Gating(SIGMOID),
    _NORMALISED,
)
_GEMMA2 = (Rope(), Windows(2, 4096), gemma.QueryScale(46))
_GEMMA3 = (Rope(), Windows(6, local_rope=True), gemma.QueryScale(62))
_GEMMA3N = (Rope(), Windows(5, local_rope=True), gemma.LayerInputs(), gemma.AltUp())
_GEMMA4 = (Rope(divisors=True), Windows(6, local_rope=True), gemma.LayerInputs(), gemma.TwoHeadSizes())
_FINAL_CAP = gemma.SoftCaps(final_logit_softcapping=30)

FAMILIES = (
    Family("llama", "mixtral", (*_LLAMA, _LOCAL_EXPERTS, _PLAIN), PAIRED, _has_experts),
    Family("llama", "llama", _LLAMA, PAIRED, also=("mistral",)),
    Family(
        "mistral3",
        "ministral3",
        (*_MISTRAL3, attention.Temperature()),
        PAIRED,
        lambda file: file.get("attention.temperature_scale"),
    ),
    Family("mistral3", "mistral", _MISTRAL3, PAIRED),
    Family("smollm3", "smollm3", (*_QWEN, attention.SomeWithoutRope()), PAIRED),
    Family("llama4", "llama4_text", _LLAMA4, rules.TRANSPOSED_EXPERTS),
    Family("phi3", "phi3", (Rope(partial=True, divisors=True), NoWindow(followed=True))),
    Family(
        "gpt-oss",
        "gpt_oss",
        (Rope(truncates=False), Windows(2), _LOCAL_EXPERTS, ExpertWidth("intermediate_size")),
        rules.GPT_OSS,
        head=True,
    ),
    Family("qwen2", "qwen2", _QWEN),
    Family("qwen3", "qwen3", _QWEN),
    Family("qwen3moe", "qwen3_moe", (*_QWEN, _LOCAL_EXPERTS, _PLAIN, ExpertWidth(), _NORMALISED)),
    Family("qwen3next", "qwen3_next", (*_DELTA_NET, *_QWEN_EXPERTS, _NORMALISED), rules.QWEN3_NEXT),
    Family("qwen35", "qwen3_5_text", (*_DELTA_NET, attention.Sections()), rules.QWEN3_5),
    Family("qwen35moe", "qwen3_5_moe_text", (*_DELTA_NET, attention.Sections(), *_QWEN_EXPERTS), rules.QWEN3_5),
    Family("qwen4exp", "qwen4_exp_text", _QWEN4, rules.QWEN4, table="qwen35moe"),
    Family(
        "gemma2",
        "gemma2",
        (*_GEMMA2, gemma.SoftCaps(attn_logit_softcapping=50, final_logit_softcapping=30)),
        PLUS_ONE,
        head=False,
    ),
    Family("gemma3", "gemma3_text", (*_GEMMA3, gemma.SoftCaps(final_logit_softcapping=0)), PLUS_ONE),
    Family("gemma3n", "gemma3n_text", (*_GEMMA3N, _FINAL_CAP), rules.GEMMA3N),
    Family(
        "gemma4",
        "gemma4_text",
        (*_GEMMA4, gemma.ExpertsBeside(), _FINAL_CAP),
        rules.GEMMA4,
        also=("gemma4_unified_text",),
    ),
    Family("glm4moe", "glm4_moe", (Rope(partial=True), *_V3_EXPERTS, attention.HeadNorms())),
    Family(
        "deepseek2",
        "deepseek_v2",
        (*_LATENT, *_ROUTED, mixtures.Routing(softmax=True), Gating(SOFTMAX)),
        reads=_has_softmax,
    ),
    Family("deepseek2", "deepseek_v3", (*_LATENT, *_V3_EXPERTS), also=("glm4_moe_lite", "kimi_k2")),
    Family("deepseek32", "deepseek_v32", (*_LATENT, *_V3_EXPERTS, *_INDEXER), table="glm-dsa"),
    Family(
        "glm-dsa",
        "glm_moe_dsa",
        (attention.Latent(), Rope(), attention.LatentYarn(), *_V3_EXPERTS, *_INDEXER, sparse.SharedIndexers()),
    ),
    Family("deepseek4", "deepseek_v4", _DEEPSEEK4, rules.DEEPSEEK4, table="deepseek2", head=True),
    Family(
        "glm5-next", "glm5_next_text", _GLM5_NEXT, rules.GLM5_NEXT, table="kimi-linear", head=True, wrapper="glm5_next"
    ),
    Family("kimi-linear", "kimi_linear", _KIMI_LINEAR, rules.KIMI_LINEAR, head=True),
    Family("minimax-m2", "minimax_m2", _MINIMAX, head=True),
    Family("minimax-m3", "minimax_m3_vl_text", _MINIMAX_M3, rules.MINIMAX_M3, table="deepseek2", head=True),
    Family(
        "granitehybrid",
        "granitemoehybrid",
        _GRANITE_HYBRID,
        PAIRED | rules.MAMBA | rules.SHARED_MLP,
        _has_experts,
        lambda config: _has_mamba(config) and config["num_local_experts"],
    ),
    Family(
        "granitehybrid", "granitemoehybrid", _GRANITE_HYBRID, PAIRED | rules.MAMBA | rules.ONLY_MLP, writes=_has_mamba
    ),
    Family(
        "granitemoe",
        "granitemoehybrid",
        _GRANITE4,
        PAIRED | rules.SHARED_MLP,
        lambda file: _is_granite4(file) and _has_experts(file),
        lambda config: config["num_local_experts"],
    ),
    Family("granite", "granitemoehybrid", _GRANITE4, PAIRED | rules.ONLY_MLP, _is_granite4),
    Family(
        "granitemoe",
        "granitemoeshared",
        (*_GRANITE, _LOCAL_EXPERTS, Keys(shared_intermediate_size=SHARED_WIDTH)),
        PAIRED | rules.SHARED_MLP,
        lambda file: file.get(SHARED_WIDTH) and _has_experts(file),
    ),
    Family("granitemoe", "granitemoe", (*_GRANITE, _LOCAL_EXPERTS), PAIRED, _has_experts),
    Family("granite", "granite", _GRANITE, PAIRED),
    Family("granitemoe", "granite", _GRANITE, PAIRED),
    Family(
        "nemotron_h_moe",
        "nemotron_h",
        (*_NEMOTRON, *_NEMOTRON_EXPERTS),
        PAIRED | rules.MAMBA,
        writes=lambda config: "moe" in config["layer_types"],
        saved_as=_BACKBONE,
    ),
    Family("nemotron_h", "nemotron_h", _NEMOTRON, PAIRED | rules.MAMBA, saved_as=_BACKBONE),
    Family("lfm2", "lfm2", _LFM2),
    Family(
        "lfm2moe",
        "lfm2_moe",
        (*_LFM2, experts("num_experts"), ExpertWidth(), Keys(num_dense_layers=mixtures.DENSE_LAYERS), Gating(SIGMOID)),
    ),
)
ARCHITECTURES = sorted({family.architecture for family in FAMILIES})
