from .bp import BPClassifier as BPClassifier
from .discriminant import DiscriminantClassifier as DiscriminantClassifier
from .elman import ElmanClassifier as ElmanClassifier
from .pnn import PNNClassifier as PNNClassifier
from .rbf import RBFClassifier as RBFClassifier
from .ridge import RidgeClassifier as RidgeClassifier
from .svm import SVMClassifier as SVMClassifier
