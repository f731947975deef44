"""Pictures and masks, and torchvision's stock transforms fused with their decoding.

bytes -> Picture -> View -> Conversion -> a tensor, or a row of the batch
        (header)    (crops, resizes and flips, chosen before anything is decoded)
"""
