from .encoder import Encoder as Encoder
from .extractor import BaseExtractor as BaseExtractor
from .pca import EnergyPCA as EnergyPCA
from .signal_extractors import MFCC as MFCC
from .signal_extractors import Contours as Contours
from .signal_extractors import Prosody as Prosody
from .supervector import Supervector as Supervector
from .zscore import ZScore as ZScore
