"""Qualcomm's NPUs, through QNN: whole layers become static graphs in scaled fp16."""
