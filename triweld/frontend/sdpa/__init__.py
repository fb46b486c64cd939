"""`scaled_dot_product_attention`: Triweld's kernel, or torch's."""
