"""TMEM and SMEM: their banks, and the address generators and ports through which engines reach them."""
