"""Piper behind /v1/audio/speech, one sentence at a time. It also writes each reply to a WAV file of its own."""

import json
import struct
import sys
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from piper import PiperVoice

port, model, folder = sys.argv[1:]
voice, numbers, one_at_a_time = PiperVoice.load(model), count(), threading.Lock()
rate = voice.config.sample_rate
HEADER = struct.pack("<4si8sIHHIIHH4si", b"RIFF", -1, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", -1)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.begin("application/json")
        self.send(b'{"data": [{"id": "piper"}]}')
        self.send(b"")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.begin(f"audio/{body['response_format']}")
        if body["response_format"] == "wav":
            self.send(HEADER)
        with one_at_a_time, wave.open(str(Path(folder, f"{next(numbers)}.wav")), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            for sentence in voice.synthesize(body["input"]):
                self.send(sentence.audio_int16_bytes)
                file.writeframes(sentence.audio_int16_bytes)
        self.send(b"")

    def begin(self, kind):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def send(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))


ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
