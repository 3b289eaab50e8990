"""`trainer.arithmetic=universal` gives the same bits on any machine; see docs/universal.md.

IEEE 754 fixes the result of +, -, *, / and the square root. All else is built here from those five,
one at a time, so that no kernel can fuse two of them. Read in this order:

    sums, products, functions, draws   the arithmetic itself
    operations/                        torch's operations, written in it
    mode                               puts those in torch's place, and refuses the rest
"""
