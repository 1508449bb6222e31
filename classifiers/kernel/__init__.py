"""Kernel methods: PNN, RBF network, kernel ridge and SVM."""
