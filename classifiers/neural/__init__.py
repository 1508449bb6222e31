"""Neural networks trained by gradient descent: BP and Elman."""
