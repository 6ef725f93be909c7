package httplimit

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
)

// A responseWriter records the status that is sent to the client, and merges the rate limit
// headers with the handler's just before that. It has the optional methods that handlers
// assert, and Unwrap for http.ResponseController.
type responseWriter struct {
	http.ResponseWriter
	headers         limitHeaders
	lastReadWasFull atomic.Bool // see requestBody; a reverse proxy reads the body on another goroutine
	status          int16       // 0 until the final header is sent

	headerAccessed    bool // the handler may have changed the header
	sentInformational bool // httputil.ReverseProxy clears the header after a 1xx response
}

// newResponseWriter makes one allocation. The requestBody is nil unless r has an HTTP/1 body.
func newResponseWriter(underlying http.ResponseWriter, r *http.Request) (*responseWriter, *requestBody) {
	if r.ContentLength == 0 || r.ProtoMajor != 1 || r.Body == nil {
		return &responseWriter{ResponseWriter: underlying}, nil
	}
	both := new(struct {
		writer responseWriter
		body   requestBody
	})
	both.writer.ResponseWriter, both.body = underlying, requestBody{r.Body, &both.writer}
	return &both.writer, &both.body
}

// serve calls handler with w and, unless it is nil, body. It returns the response's status.
func (w *responseWriter) serve(handler http.Handler, r *http.Request, body *requestBody) int {
	if body != nil {
		r.Body = body
		defer body.restore(r)
	}
	handler.ServeHTTP(w, r)
	w.prepareHeader()
	w.recordStatus(http.StatusOK)
	return int(w.status)
}

// prepareHeader runs before each call that may send the final header.
func (w *responseWriter) prepareHeader() {
	if w.status != 0 {
		return
	}
	if w.headerAccessed && w.headers.isSet() {
		if header := w.ResponseWriter.Header(); w.sentInformational || !w.headers.isIntact(header) {
			w.headers.mergeInto(header)
		}
	}
	if w.lastReadWasFull.Load() {
		w.forwardBodyLimit()
	}
}

// recordStatus keeps the first status, as net/http does.
func (w *responseWriter) recordStatus(status int) {
	if w.status == 0 {
		w.status = int16(status)
	}
}

func (w *responseWriter) Header() http.Header {
	w.headerAccessed = true
	return w.ResponseWriter.Header()
}

func (w *responseWriter) WriteHeader(status int) {
	if status < http.StatusOK && status != http.StatusSwitchingProtocols {
		w.sentInformational = true
	} else {
		w.prepareHeader()
		w.recordStatus(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *responseWriter) Write(p []byte) (int, error) {
	w.prepareHeader()
	w.recordStatus(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *responseWriter) WriteString(s string) (int, error) {
	w.prepareHeader()
	w.recordStatus(http.StatusOK)
	return io.WriteString(w.ResponseWriter, s)
}

// ReadFrom lets the underlying writer use sendfile.
func (w *responseWriter) ReadFrom(r io.Reader) (int64, error) {
	w.prepareHeader()
	n, err := io.Copy(w.ResponseWriter, r)
	if n > 0 {
		w.recordStatus(http.StatusOK)
	}
	return n, err
}

func (w *responseWriter) Flush() { _ = w.FlushError() }

func (w *responseWriter) FlushError() error {
	w.prepareHeader()
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if !errors.Is(err, http.ErrNotSupported) {
		w.recordStatus(http.StatusOK)
	}
	return err
}

func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.recordStatus(http.StatusSwitchingProtocols)
	}
	return conn, buffered, err
}

func (w *responseWriter) Push(target string, opts *http.PushOptions) error {
	if pusher, ok := w.ResponseWriter.(http.Pusher); ok {
		return pusher.Push(target, opts)
	}
	return http.ErrNotSupported
}

// CloseNotify is deprecated in net/http, but gin's Stream depends on it.
func (w *responseWriter) CloseNotify() <-chan bool {
	if notifier, ok := w.ResponseWriter.(interface{ CloseNotify() <-chan bool }); ok {
		return notifier.CloseNotify()
	}
	return nil
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A requestBody detects that an http.MaxBytesReader has reached its limit. That reader makes
// the server close the connection through an unexported method, which no wrapper can forward.
//
// Its last Read asks for one byte more than the limit has left, and gets all of it. Any other
// reader that stops after such a Read is treated alike, which costs only the connection's reuse.
type requestBody struct {
	io.ReadCloser
	writer *responseWriter
}

func (b *requestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.writer.lastReadWasFull.Store(n > 0 && n == len(p) && err == nil)
	return n, err
}

// restore gives r its own body again, unless the handler has replaced b.
func (b *requestBody) restore(r *http.Request) {
	if b.writer.lastReadWasFull.Load() { // the limit may have been reached after the header was sent
		b.writer.forwardBodyLimit()
	}
	if r.Body == b {
		r.Body = b.ReadCloser
	}
}

// forwardBodyLimit exceeds a MaxBytesReader on the underlying writer, as the handler's was exceeded.
func (w *responseWriter) forwardBodyLimit() {
	_, _ = http.MaxBytesReader(w.ResponseWriter, io.NopCloser(strings.NewReader("x")), 0).Read(make([]byte, 1))
}
