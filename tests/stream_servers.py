"""HTTP and RTSP servers on loopback that stream numbered frames to an authenticated client."""

import base64
import io
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
from PIL import Image
from video_files import make_frame

USER, PASSWORD = 'viewer', 'p4ssw0rd'
FRAME_INTERVAL = 0.02


class StreamHandler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            while request := b''.join(iter(lambda: self.rfile.readline().removeprefix(b'\r\n'), b'')).decode():
                if self.answer_request(request):
                    return

    def answer_request(self, request):
        """Send the response, and return whether the connection ends."""
        method, target, protocol = request.split()[:3]

        def respond(status='200 OK', headers='', body=b''):
            sequence = ''.join(re.findall(r'CSeq: \d+\r\n', request))
            length = f'Content-Length: {len(body)}\r\n' if body else ''
            self.wfile.write(f'{protocol} {status}\r\n{sequence}{headers}{length}\r\n'.encode() + body)

        if base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode() not in request:
            respond('401 Unauthorized', 'WWW-Authenticate: Basic realm="camera"\r\n')
        elif method == 'GET' and self.server.file_content:
            respond(body=self.server.file_content)
        elif method == 'GET':
            respond(headers='Content-Type: multipart/x-mixed-replace;boundary=frame\r\n')
            self.send_mjpeg()
        elif method == 'DESCRIBE':
            description = b'v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n'
            respond(headers='Content-Type: application/sdp\r\n', body=description)
        elif method == 'SETUP':
            respond(headers='Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n')
        else:
            respond()
            if method == 'PLAY':
                self.send_rtp()
                return True
        return method == 'GET'

    def generate_frames(self):
        while not self.server.is_stopped.wait(FRAME_INTERVAL) and not self.server.disconnect.is_set():
            self.server.sent_count += 1
            yield make_frame(self.server.sent_count)
        self.server.disconnect.clear()

    def send_mjpeg(self):
        for image in self.generate_frames():
            Image.fromarray(image).save(buffer := io.BytesIO(), 'JPEG')
            header = f'--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {buffer.tell()}\r\n\r\n'
            self.wfile.write(header.encode() + buffer.getvalue() + b'\r\n')

    def send_rtp(self):
        encoder, sequence = av.CodecContext.create('libx264', 'w'), 0
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 64, 48, 'yuv420p', Fraction(1, 50)
        encoder.options = dict(tune='zerolatency', g='5')
        for index, image in enumerate(self.generate_frames()):
            frame = av.VideoFrame.from_ndarray(image, format='rgb24')
            frame.pts = index
            units = re.split(b'\0?\0\0\1', bytes(encoder.encode(frame)[0]))[1:]
            for unit in units:
                sequence, marker = sequence + 1, 0x80 * (unit is units[-1])
                packet = struct.pack('>BBHII', 0x80, 96 | marker, sequence, index * 1800, 1) + unit
                self.wfile.write(b'$\0' + struct.pack('>H', len(packet)) + packet)


@contextmanager
def serve_stream(scheme, file_content=None):
    """Yield a server with `url`, `sent_count`, and the events `disconnect` and `is_stopped`."""
    with socketserver.ThreadingTCPServer(('127.0.0.1', 0), StreamHandler) as server:
        server.daemon_threads, server.file_content, server.sent_count = True, file_content, 0
        server.disconnect, server.is_stopped = threading.Event(), threading.Event()
        server.url = f'{scheme}://{USER}:{PASSWORD}@127.0.0.1:{server.server_address[1]}/live?token={PASSWORD}'
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_stopped.set()
            server.shutdown()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, 'timeout'
        time.sleep(0.01)
