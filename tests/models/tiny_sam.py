"""segment-anything's own model, with a shrunken encoder."""

from functools import partial

import torch
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer
from transformers import SamImageProcessorPil

from monai_unc.models.medsam.checkpoint import load_sam

SIDE = 128


def tiny_sam():
    torch.manual_seed(0)
    norm = partial(torch.nn.LayerNorm, eps=1e-6)
    encoder = ImageEncoderViT(
        SIDE, 16, 3, 16, 2, 2, norm_layer=norm, use_rel_pos=True, window_size=14, global_attn_indexes=[1]
    )
    decoder = MaskDecoder(transformer_dim=256, transformer=TwoWayTransformer(2, 256, 8, 2048))
    model = Sam(encoder, PromptEncoder(256, (SIDE // 16,) * 2, (SIDE, SIDE), 16), decoder).eval()
    for name, weight in model.named_parameters():
        if "pos" in name or "hypernetworks" in name:
            weight.data.normal_(0, 0.1)
    return model


def in_hub_format(pth, folder):
    """The checkpoint's model and image processor, which are also saved in ``folder``."""
    sam = load_sam(pth)
    images = SamImageProcessorPil(size={"longest_edge": SIDE}, pad_size={"height": SIDE, "width": SIDE})
    sam.save_pretrained(folder)
    images.save_pretrained(folder)
    return sam, images
