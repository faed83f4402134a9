package httpadapter

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// replay sends a stored answer. A failed write means that the client has gone,
// and its next retry replays again.
func (a *answer) replay(w http.ResponseWriter, r *http.Request) {
	h := w.Header()
	if a.isGzip() && !acceptsGzip(r.Header) {
		if plain, err := gzip.NewReader(bytes.NewReader(a.body)); err == nil {
			a.replayDecoded(w, plain)
			return
		}
	}
	apply(h, a.header)
	h[replayedHeader] = []string{"true"}
	if !a.implicit {
		w.WriteHeader(a.status)
	}
	sent := 0
	writeUpTo := func(end int) {
		if end > sent {
			_, _ = w.Write(a.body[sent:end])
			sent = end
		}
	}
	if a.flushed {
		writeUpTo(min(a.firstWrite, a.firstFlush))
		writeUpTo(a.firstFlush)
		_ = http.NewResponseController(w).Flush()
	}
	writeUpTo(a.firstWrite)
	writeUpTo(len(a.body))
	apply(h, a.trailer)
}

// replayDecoded streams, because the plain body may be far larger than the record.
func (a *answer) replayDecoded(w http.ResponseWriter, plain io.Reader) {
	h := w.Header()
	apply(h, a.header)
	h[replayedHeader] = []string{"true"}
	// These describe the compressed bytes.
	for _, name := range []string{"Content-Encoding", "Content-Length", "Content-Digest", "Repr-Digest"} {
		delete(h, name)
	}
	if tag := h.Get("Etag"); strings.HasPrefix(tag, `"`) {
		h.Set("Etag", "W/"+tag)
	}
	w.WriteHeader(a.status)
	if _, err := io.Copy(w, plain); err != nil {
		panic(http.ErrAbortHandler) // a part must not pass for the whole
	}
	if len(a.trailer) > 0 {
		_ = http.NewResponseController(w).Flush()
		apply(h, a.trailer)
	}
}

func (a *answer) isGzip() bool {
	return slices.ContainsFunc(a.header, func(e edit) bool {
		return e.name == "Content-Encoding" && len(e.values) == 1 && namesGzip(e.values[0])
	})
}

func namesGzip(coding string) bool {
	return strings.EqualFold(coding, "gzip") || strings.EqualFold(coding, "x-gzip")
}

// acceptsGzip takes silence for no: such a client, like plain curl, seldom decodes.
func acceptsGzip(h http.Header) bool {
	wildcard := false
	for _, line := range h["Accept-Encoding"] {
		for item := range strings.SplitSeq(line, ",") {
			coding, weight, weighted := strings.Cut(item, ";")
			_, number, _ := strings.Cut(weight, "=")
			q, _ := strconv.ParseFloat(strings.TrimSpace(number), 64)
			switch coding = strings.TrimSpace(coding); {
			case namesGzip(coding):
				return !weighted || q > 0
			case coding == "*":
				wildcard = !weighted || q > 0
			}
		}
	}
	return wildcard
}
