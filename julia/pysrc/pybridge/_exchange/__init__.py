"""What Julia needs in order to exchange tensors, values and errors. It needs only torch."""
