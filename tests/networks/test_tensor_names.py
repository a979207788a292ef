"""The tensor names of model formats 1 and 2 map onto today's networks."""

import numpy as np
import pytest
import torch

from vadcli.images.embedding_index import BACKBONE_SIDE_LENGTH
from vadcli.methods import METHODS
from vadcli.models.tensor_names import rename_input_spec_fields, rename_network_tensors
from vadcli.networks.protocol import InputSpec

# The `state_dict` names of each network in format 2, in their original order.
RD_VIDEO = """
    memory r.log_sigma r.read.weight r.read.bias r.mean.weight r.mean.bias r.paint.weight
    r.paint.bias d.read.weight d.read.bias d.mix.0.weight d.mix.0.bias d.mix.2.weight d.mix.2.bias
    d.head.seen.weight d.head.seen.bias d.head.place.0.weight d.head.place.0.bias
    d.head.place.2.weight d.head.place.2.bias d.head.logits.weight d.head.logits.bias
"""
RD_SMALL_IMAGES = """
    centres whiteners r.0.weight r.0.bias r.2.weight r.2.bias r.3.weight r.3.bias r.5.weight
    r.5.bias d.0.0.weight d.0.1.weight d.0.1.bias d.0.1.running_mean d.0.1.running_var
    d.0.1.num_batches_tracked d.0.3.weight d.0.4.weight d.0.4.bias d.0.4.running_mean
    d.0.4.running_var d.0.4.num_batches_tracked d.0.6.weight d.0.7.weight d.0.7.bias
    d.0.7.running_mean d.0.7.running_var d.0.7.num_batches_tracked d.2.weight d.2.bias
    answer.1.weight answer.1.bias
"""
RD_LARGE_IMAGES = """
    centres whiteners r.0.weight r.0.bias r.2.weight r.2.bias r.3.weight r.3.bias r.5.weight
    r.5.bias d.0.0.weight d.0.1.weight d.0.1.bias d.0.1.running_mean d.0.1.running_var
    d.0.1.num_batches_tracked d.0.3.weight d.0.4.weight d.0.4.bias d.0.4.running_mean
    d.0.4.running_var d.0.4.num_batches_tracked d.0.6.weight d.0.7.weight d.0.7.bias
    d.0.7.running_mean d.0.7.running_var d.0.7.num_batches_tracked d.0.9.weight d.0.10.weight
    d.0.10.bias d.0.10.running_mean d.0.10.running_var d.0.10.num_batches_tracked d.2.weight
    d.2.bias answer.1.weight answer.1.bias
"""
RD_PAPER_SMALL_VIDEO = """
    r.encode.0.weight r.encode.0.bias r.encode.1.weight r.encode.1.bias r.encode.1.running_mean
    r.encode.1.running_var r.encode.1.num_batches_tracked r.encode.3.weight r.encode.3.bias
    r.encode.4.weight r.encode.4.bias r.encode.4.running_mean r.encode.4.running_var
    r.encode.4.num_batches_tracked r.encode.6.weight r.encode.6.bias r.decode.0.weight
    r.decode.0.bias r.decode.1.weight r.decode.1.bias r.decode.1.running_mean
    r.decode.1.running_var r.decode.1.num_batches_tracked r.decode.3.weight r.decode.3.bias
    r.decode.4.weight r.decode.4.bias r.decode.4.running_mean r.decode.4.running_var
    r.decode.4.num_batches_tracked r.decode.6.weight r.decode.6.bias d.1.weight d.1.bias d.2.weight
    d.2.bias d.2.running_mean d.2.running_var d.2.num_batches_tracked d.4.weight d.4.bias
    d.5.weight d.5.bias d.5.running_mean d.5.running_var d.5.num_batches_tracked d.8.weight
    d.8.bias
"""
RD_PAPER_SMALL_IMAGES = """
    r.encode.0.weight r.encode.0.bias r.encode.1.weight r.encode.1.bias r.encode.1.running_mean
    r.encode.1.running_var r.encode.1.num_batches_tracked r.encode.3.weight r.encode.3.bias
    r.encode.4.weight r.encode.4.bias r.encode.4.running_mean r.encode.4.running_var
    r.encode.4.num_batches_tracked r.encode.6.weight r.encode.6.bias r.decode.0.weight
    r.decode.0.bias r.decode.1.weight r.decode.1.bias r.decode.1.running_mean
    r.decode.1.running_var r.decode.1.num_batches_tracked r.decode.3.weight r.decode.3.bias
    r.decode.4.weight r.decode.4.bias r.decode.4.running_mean r.decode.4.running_var
    r.decode.4.num_batches_tracked r.decode.6.weight r.decode.6.bias d.1.weight d.1.bias d.2.weight
    d.2.bias d.2.running_mean d.2.running_var d.2.num_batches_tracked d.4.weight d.4.bias
    d.5.weight d.5.bias d.5.running_mean d.5.running_var d.5.num_batches_tracked d.7.weight
    d.7.bias d.8.weight d.8.bias d.8.running_mean d.8.running_var d.8.num_batches_tracked
    d.10.weight d.10.bias
"""
RD_PAPER_PUBLISHED = """
    r.encode.0.weight r.encode.0.bias r.encode.1.weight r.encode.1.bias r.encode.1.running_mean
    r.encode.1.running_var r.encode.1.num_batches_tracked r.encode.3.weight r.encode.3.bias
    r.encode.4.weight r.encode.4.bias r.encode.4.running_mean r.encode.4.running_var
    r.encode.4.num_batches_tracked r.encode.6.weight r.encode.6.bias r.encode.7.weight
    r.encode.7.bias r.encode.7.running_mean r.encode.7.running_var r.encode.7.num_batches_tracked
    r.encode.9.weight r.encode.9.bias r.encode.10.weight r.encode.10.bias r.encode.10.running_mean
    r.encode.10.running_var r.encode.10.num_batches_tracked r.encode.13.weight r.encode.13.bias
    r.decode.0.weight r.decode.0.bias r.decode.2.weight r.decode.2.bias r.decode.2.running_mean
    r.decode.2.running_var r.decode.2.num_batches_tracked r.decode.4.weight r.decode.4.bias
    r.decode.5.weight r.decode.5.bias r.decode.5.running_mean r.decode.5.running_var
    r.decode.5.num_batches_tracked r.decode.7.weight r.decode.7.bias r.decode.8.weight
    r.decode.8.bias r.decode.8.running_mean r.decode.8.running_var r.decode.8.num_batches_tracked
    r.decode.10.weight r.decode.10.bias r.decode.11.weight r.decode.11.bias
    r.decode.11.running_mean r.decode.11.running_var r.decode.11.num_batches_tracked
    r.decode.13.weight r.decode.13.bias d.0.weight d.0.bias d.1.weight d.1.bias d.1.running_mean
    d.1.running_var d.1.num_batches_tracked d.3.weight d.3.bias d.4.weight d.4.bias
    d.4.running_mean d.4.running_var d.4.num_batches_tracked d.6.weight d.6.bias d.7.weight
    d.7.bias d.7.running_mean d.7.running_var d.7.num_batches_tracked d.9.weight d.9.bias
    d.10.weight d.10.bias d.10.running_mean d.10.running_var d.10.num_batches_tracked d.13.weight
    d.13.bias
"""
SVDD = """
    centre span phi.0.weight phi.1.running_mean phi.1.running_var phi.1.num_batches_tracked
    phi.4.weight phi.5.running_mean phi.5.running_var phi.5.num_batches_tracked phi.9.weight
"""
ULSIF = """
    logit.0.0.weight logit.0.1.weight logit.0.1.bias logit.0.1.running_mean logit.0.1.running_var
    logit.0.1.num_batches_tracked logit.0.3.weight logit.0.4.weight logit.0.4.bias
    logit.0.4.running_mean logit.0.4.running_var logit.0.4.num_batches_tracked logit.0.6.weight
    logit.0.7.weight logit.0.7.bias logit.0.7.running_mean logit.0.7.running_var
    logit.0.7.num_batches_tracked logit.2.weight logit.2.bias
"""
MEMBERSHIP = """
    shared.0.0.weight shared.0.1.weight shared.0.1.bias shared.0.1.running_mean
    shared.0.1.running_var shared.0.1.num_batches_tracked shared.0.3.weight shared.0.4.weight
    shared.0.4.bias shared.0.4.running_mean shared.0.4.running_var shared.0.4.num_batches_tracked
    shared.0.6.weight shared.0.7.weight shared.0.7.bias shared.0.7.running_mean
    shared.0.7.running_var shared.0.7.num_batches_tracked shared.2.weight shared.2.bias
    shared.3.weight shared.3.bias known.weight known.bias reference.weight reference.bias
"""


def create_image_spec(side_length=32, **fields):
    return InputSpec(is_image_model=True, channel_count=3, side_length=side_length, **fields)


CASES = {
    "rd-video": ("rd", {}, InputSpec(), RD_VIDEO),
    "rd-small-images": ("rd", {}, create_image_spec(), RD_SMALL_IMAGES),
    "rd-large-images": ("rd", {}, create_image_spec(64), RD_LARGE_IMAGES),
    "rd-paper-small-video": ("rd-paper", {}, InputSpec(), RD_PAPER_SMALL_VIDEO),
    "rd-paper-small-images": ("rd-paper", {}, create_image_spec(), RD_PAPER_SMALL_IMAGES),
    "rd-paper-video": ("rd-paper", {"networks": "paper"}, InputSpec(), RD_PAPER_PUBLISHED),
    "rd-paper-images": ("rd-paper", {"networks": "paper"}, create_image_spec(), RD_PAPER_PUBLISHED),
    "svdd-video": ("svdd", {}, InputSpec(), SVDD),
    "svdd-images": ("svdd", {}, create_image_spec(), SVDD),
    "ulsif-video": ("ulsif", {}, InputSpec(), ULSIF),
    "ulsif-images": ("ulsif", {}, create_image_spec(), ULSIF),
    "membership": ("membership", {}, create_image_spec(class_count=2), MEMBERSHIP),
}


def build_network(method, input_spec, **settings):
    return METHODS[method].build_network(METHODS[method].settings_class(**settings), input_spec)


def map_tensor_names(method, is_image_model, names):
    return list(rename_network_tensors(method, is_image_model, dict.fromkeys(names, np.zeros(1))))


@pytest.mark.parametrize(
    ("method", "settings", "input_spec", "old_names"), CASES.values(), ids=CASES
)
def test_old_names_map_to_the_state_dict_in_order(method, settings, input_spec, old_names):
    expected = list(build_network(method, input_spec, **settings).state_dict())
    assert map_tensor_names(method, input_spec.is_image_model, old_names.split()) == expected
    assert map_tensor_names(method, input_spec.is_image_model, expected) == expected


def test_embedding_index_loads_from_old_names():
    network = build_network("rd", create_image_spec(BACKBONE_SIDE_LENGTH))
    arrays = [values.numpy() for values in network.state_dict().values()]
    tensors = dict(zip(RD_LARGE_IMAGES.split(), arrays, strict=True))
    tensors |= {"gallery.kept": np.ones((2, 3)), "gallery.blocks/0/0/conv_dw/bias": np.zeros(4)}
    renamed = rename_network_tensors("rd", True, tensors)
    network.load_state_dict({name: torch.from_numpy(values) for name, values in renamed.items()})
    shapes = {name: values.shape for name, values in network.embedding_index.named_buffers()}
    assert shapes == {"embeddings": (2, 3), "blocks/0/0/conv_dw/bias": (4,)}
    assert map_tensor_names("rd", True, renamed) == list(renamed)


def test_membership_backbone_names_are_preserved():
    backbone_name = "backbone.network.embedder.embedder.convolution.weight"
    assert map_tensor_names("membership", True, [backbone_name, "shared.log_weights"]) == [
        backbone_name,
        "shared_layers.log_weights",
    ]


def test_old_input_spec_fields_are_renamed():
    stored = {
        "stills": True,
        "channels": 3,
        "side": 64,
        "classes": 5,
        "reference_classes": 2,
        "blueprint": "{}",
    }
    renamed = rename_input_spec_fields(stored)
    expected = create_image_spec(
        64, class_count=5, reference_class_count=2, architecture_config="{}"
    )
    assert InputSpec(**renamed) == expected
    assert rename_input_spec_fields(renamed) == renamed
