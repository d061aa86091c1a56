"""The quantized layers and optimizers of bitsandbytes. Only a program that has imported that library gets here."""
