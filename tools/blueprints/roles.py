"""What a layer's tensors are for, told by their names."""

import re

from tools.blueprints.observing import Weights

_WEIGHT = r"(?:\.linear)?\.weight$"
_MIXER = r"mamba|mixer|linear_attn|conv|temporal_block|mlstm"
_MLP = r"mlp|feed_?forward|ffn|ff\b|moe|expert|intermediate|^output\.|^fc|^linear\d"
_ROUTER = r"(?:^|\.)(?:gate|router|shared_expert_gate|wg)\.(?:\w+\.)*weight$"
_ATTENTION_ROLES = {
    "qkv": r"qkv|qkv_proj|query_key_value|c_attn|Wqkv|in_proj|att_proj",
    "q": r"q_proj|q_a_proj|q|query|q_lin|wq|Wq|project_q",
    "k": r"k_proj|k|key|k_lin|wk|Wk|project_k",
    "v": r"v_proj|kv_a_proj_with_mqa|kv_proj|v|value|v_lin|wv|Wv|project_v",
    "o": r"o_proj|o_b_proj|out_proj|o|dense|c_proj|proj|out_lin|wo|Wo|output|projection_layer|attention_out",
}
_MLP_ROLES = {
    "gate_up": r"gate_up_proj|input_linear|Wi",
    "gate": r"gate_proj|w_0",
    "down": r"down_proj|output_linear|\w*fc_?2|w2|wo|Wo|dense_4h_to_h|c_proj|fc_out|lin2|linear_?2|layer_2|w_out|2",
    "up": r"up_proj|\w*fc_?1|w1|w3|v1|wi|dense_h_to_4h|c_fc|fc_in|lin1|linear_?1|layer_1|dense|w_1|0",
}


def last_word(name: str) -> str:
    """Give the name by which `target_modules` picks a linear layer."""
    return re.sub(_WEIGHT, "", name).rpartition(".")[2]


def linear_role(name: str, layer: Weights) -> str | None:
    """Give a linear layer its `Linear.role`; None for a router, which keeps nothing of note."""
    parent, _, last = re.sub(_WEIGHT, "", name).rpartition(".")
    if re.search(_ROUTER, name):
        return None
    if _is_recurrent(parent, layer):
        if re.fullmatch(r"in_proj\w*|[qkv]_proj|linear_[xy]", last):
            return "mix_in"
        return "mix_out" if last in ("out_proj", "o_proj", "linear_out") else "latent"
    if re.search(_MLP, name) or last in ("up_proj", "down_proj"):
        return _mlp_role(name, last, layer)
    return next((role for role, names in _ATTENTION_ROLES.items() if re.fullmatch(names, last)), "latent")


def norm_role(name: str, layer: Weights) -> str:
    """Name the sum of a blueprint's stack that takes a tensor which is no linear layer."""
    if layer[name].kind != "norm":
        return "recurrence" if re.search(r"(?:A_log|recurrent_param|time_decay)$", name) else "other"
    return "head_norms" if re.search(r"\b(?:[qk]|query|key)_(?:layer_?)?norm", name) else "norms"


def _is_recurrent(parent: str, layer: Weights) -> bool:
    has_convolution = any(re.match(rf"{re.escape(parent)}\.(?:\w_)?conv", name) for name in layer)
    return has_convolution and re.search(_MIXER + "|self_attn", parent) is not None


def _mlp_role(name: str, last: str, layer: Weights) -> str:
    if last == "w1" and any(name.replace("w1", other) in layer for other in ("w3", "v1")):
        return "gate"
    if name.startswith("output."):  # BERT calls both halves `dense`
        return "down"
    return next((role for role, names in _MLP_ROLES.items() if re.fullmatch(names, last)), "latent")
