"""Metrics: functions that give a batch's mean, and objects that add up or keep parts of a pass.

Those for classification take logits with the classes on the last axis, or one logit a sample for
two classes. Targets are class numbers, or probabilities in the shape of the logits. A label of
-100 is left out. In a learner, so is whatever its loss ignores or masks, and targets that the loss
takes for multi-hot are so here too.
"""
