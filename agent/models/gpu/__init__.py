"""The FP16 TensorRT back end. Importing it loads neither TensorRT nor PyCUDA."""
