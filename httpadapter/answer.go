package httpadapter

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/oncekey/oncekey"
)

// answer is what a handler did to its ResponseWriter, as far as a client can tell.
type answer struct {
	status   int
	implicit bool // the handler never called WriteHeader
	header   []edit
	trailer  []edit
	body     []byte

	// The server and outer middleware guess a missing Content-Type from the first
	// write or flush, and a flush allows undeclared trailers, so a replay repeats both.
	firstWrite int // its length
	flushed    bool
	firstFlush int // the length of the body at that time
}

// The stored form, in which a number is a uvarint:
//
//	answer = version flags status [firstWrite] [firstFlush] edits(header) edits(trailer) body
//	edits  = count { text(name) count<<2|op { text(value) } }
//	text   = index in commonTexts <<1|1, or length<<1 and the bytes
const answerVersion = 1

const (
	flagImplicit = 1 << iota
	flagSplit
	flagFlushed
	flagsEnd
)

// commonTexts is part of the stored form: a change needs a new answerVersion.
var commonTexts = []string{
	"Content-Type", "Content-Length", "Content-Encoding", "Content-Language", "Content-Disposition",
	"Location", "Cache-Control", "Etag", "Last-Modified", "Vary", "Link", "Set-Cookie", "Trailer",
	"X-Content-Type-Options", "X-Request-Id",
	"application/json", "application/json; charset=utf-8", "application/json; charset=UTF-8",
	"application/problem+json", "application/xml", "application/octet-stream",
	"text/plain; charset=utf-8", "text/html; charset=utf-8",
	"gzip", "no-store", "no-cache", "nosniff", "Accept-Encoding", "Origin",
}

var errBadAnswer = fmt.Errorf("%w: not an HTTP answer of a known version", oncekey.ErrUnreadable)

func (a *answer) encode() []byte {
	head := append(make([]byte, 0, 256), answerVersion, 0)
	head = appendNumber(head, a.status)
	if a.implicit {
		head[1] |= flagImplicit
	}
	if a.firstWrite < len(a.body) {
		head[1] |= flagSplit
		head = appendNumber(head, a.firstWrite)
	}
	if a.flushed {
		head[1] |= flagFlushed
		head = appendNumber(head, a.firstFlush)
	}
	return slices.Concat(appendEdits(appendEdits(head, a.header), a.trailer), a.body)
}

func appendNumber(b []byte, n int) []byte {
	return binary.AppendUvarint(b, uint64(n))
}

func appendEdits(b []byte, edits []edit) []byte {
	b = appendNumber(b, len(edits))
	for _, e := range edits {
		b = appendNumber(appendText(b, e.name), len(e.values)<<2|int(e.op))
		for _, value := range e.values {
			b = appendText(b, value)
		}
	}
	return b
}

func appendText(b []byte, s string) []byte {
	if i := slices.Index(commonTexts, s); i >= 0 {
		return appendNumber(b, i<<1|1)
	}
	return append(appendNumber(b, len(s)<<1), s...)
}

// decodeAnswer returns an answer whose body points into stored.
func decodeAnswer(stored []byte) (answer, error) {
	d := answerDecoder{rest: stored}
	version, flags := d.number(), d.number()
	if version != answerVersion || flags >= flagsEnd {
		return answer{}, errBadAnswer
	}
	a := answer{status: d.number(), implicit: flags&flagImplicit != 0, flushed: flags&flagFlushed != 0}
	if flags&flagSplit != 0 {
		a.firstWrite = d.number()
	}
	if a.flushed {
		a.firstFlush = d.number()
	}
	a.header = d.edits()
	a.trailer = d.edits()
	a.body = d.rest
	if flags&flagSplit == 0 {
		a.firstWrite = len(a.body)
	}
	if d.failed || a.status < 200 || a.status > 999 || max(a.firstWrite, a.firstFlush) > len(a.body) {
		return answer{}, errBadAnswer
	}
	return a, nil
}

type answerDecoder struct {
	rest   []byte
	failed bool
}

func (d *answerDecoder) number() int {
	n, size := binary.Uvarint(d.rest)
	if size <= 0 || n >= 1<<31 {
		d.failed = true
		return 0
	}
	d.rest = d.rest[size:]
	return int(n)
}

func (d *answerDecoder) text() string {
	code := d.number()
	switch n := code >> 1; {
	case code&1 == 1 && n < len(commonTexts):
		return commonTexts[n]
	case code&1 == 0 && n <= len(d.rest):
		s := string(d.rest[:n])
		d.rest = d.rest[n:]
		return s
	}
	d.failed = true
	return ""
}

func (d *answerDecoder) edits() []edit {
	var edits []edit
	for n := d.number(); n > 0 && !d.failed; n-- {
		e := edit{name: d.text()}
		code := d.number()
		if e.op = editOp(code & 3); e.op > opDelete {
			d.failed = true
		}
		for n := code >> 2; n > 0 && !d.failed; n-- {
			e.values = append(e.values, d.text())
		}
		edits = append(edits, e)
	}
	return edits
}
