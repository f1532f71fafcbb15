"""Small configurations of well-known models. Each takes a dropout rate, and gives data too."""

import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional

SAMPLES = 22


def images(model, side):
    return model, [torch.randn(SAMPLES, 3, side, side)], torch.randint(0, 5, (SAMPLES,))


def resnet(dropout):
    model = torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5
    )
    return images(nn.Sequential(model, nn.Dropout(dropout)), 48)


def mobilenet(dropout):
    blocks = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    return images(torchvision.models.MobileNetV2(5, 0.5, blocks, dropout=dropout), 24)


class UNet(nn.Module):
    def __init__(self, dropout):
        super().__init__()

        def block(inputs, outputs, norm):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                norm,
                nn.SiLU(),
                nn.Dropout(dropout),
            )

        self.down1, self.down2 = block(3, 8, nn.BatchNorm2d(8)), block(8, 20, nn.GroupNorm(4, 20))
        self.bottom, self.up = block(20, 20, nn.BatchNorm2d(20)), nn.ConvTranspose2d(40, 8, 2, 2)
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, x):
        full = self.down1(x)
        half = self.down2(functional.max_pool2d(full, 2))
        quarter = self.bottom(functional.avg_pool2d(half, 2))
        half = torch.cat(
            [half, functional.interpolate(quarter, scale_factor=2, mode="bilinear")], 1
        )
        return self.head(torch.cat([full, self.up(half)], 1))


def unet(dropout):
    return UNet(dropout), [torch.randn(SAMPLES, 3, 12, 12)], torch.randint(0, 5, (SAMPLES, 12, 12))


def vit(dropout):
    model = torchvision.models.VisionTransformer(12, 4, 2, 2, 24, 40, dropout, dropout, 5)
    nn.init.normal_(model.heads.head.weight, std=0.3)
    return images(model, 12)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask).logits


def padded_tokens():
    mask = torch.arange(11) < torch.randint(3, 12, (SAMPLES, 1))
    return [torch.randint(1, 53, (SAMPLES, 11)), mask.long()]


def gpt2(dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        vocab_size=53,
        n_positions=16,
        n_embd=24,
        n_layer=2,
        n_head=2,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **rates,
    )
    tokens, mask = padded_tokens()
    return (
        Logits(transformers.GPT2LMHeadModel(config)),
        [tokens, mask],
        tokens.roll(-1, 1).masked_fill(mask == 0, -100),
    )


def bert(dropout):
    config = transformers.BertConfig(
        vocab_size=53,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=40,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        num_labels=5,
        initializer_range=0.2,
    )
    return (
        Logits(transformers.BertForSequenceClassification(config)),
        padded_tokens(),
        torch.randint(0, 5, (SAMPLES,)),
    )


ARCHITECTURES = {each.__name__: each for each in (resnet, mobilenet, unet, vit, gpt2, bert)}
