# T3A: prototypes of the stream's features replace the rows of the classifier.
tuned_as = 't3a'
model = dict(batch_size=4, prototypes=dict(type='PrototypeClassifier', capacity=100))
