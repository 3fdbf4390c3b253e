from sampan import nn
from sampan.data import integer_value, integer_value_sequence, provider


@provider({"words": integer_value_sequence(5), "label": integer_value(2)})
def process(settings, filename):
    with open(filename, encoding="utf-8") as file:
        for line in file:
            yield [len(word) % 5 for word in line.split()], len(line) % 2


class Network(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(5, 3)
        self.rnn = nn.RNN(3, 2, batch_first=True)

    def forward(self, words, lengths):
        return self.rnn(self.embed(words), lengths=lengths)[1][0]
