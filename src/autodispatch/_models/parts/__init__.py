"""What holds weights. Every other room reaches a model's weights through these."""
