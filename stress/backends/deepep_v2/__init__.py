"""`deepep-v2`: DeepEP V2's `ElasticBuffer`."""
