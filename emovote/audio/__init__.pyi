from .clip import Clip as Clip
from .clip import Format as Format
from .decoding import load_audio as load_audio
from .decoding import stream_audio as stream_audio
