package httpadapter

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

var errBodyTaken = errors.New("the request body was read before the idempotency middleware")

// canon is a request's meaning as a run of items, each a tag, a length and
// bytes, so that no two meanings share a spelling. Its digest is stored: a
// change here turns every retry across an upgrade into a 422.
type canon []byte

func (c canon) text(tag byte, s string) canon {
	return append(binary.AppendUvarint(append(c, tag), uint64(len(s))), s...)
}

func (c canon) bytes(tag byte, b []byte) canon {
	return append(binary.AppendUvarint(append(c, tag), uint64(len(b))), b...)
}

func (c canon) digest(tag byte, b []byte) canon {
	sum := sha256.Sum256(b)
	return c.bytes(tag, sum[:])
}

// params adds a media type's parameters. Saying UTF-8 is the same as not saying it.
func (c canon) params(params map[string]string) canon {
	if len(params) == 0 {
		return c
	}
	for _, name := range slices.Sorted(maps.Keys(params)) {
		value := params[name]
		if name == "charset" {
			if value = strings.ToLower(value); value == "utf-8" || value == "utf8" {
				continue
			}
		}
		c = c.text('p', name).text('v', value)
	}
	return c
}

func (c canon) fields(fields []field, ignore []string) canon {
	for _, f := range fields {
		if slices.Contains(ignore, f.name) {
			continue
		}
		tag := byte('v')
		if f.file {
			tag = 'u'
		}
		c = c.text('f', f.name).text(tag, f.value).text('m', f.meta)
	}
	return c
}

// route adds an escaped path by segments, so that %2F is not a slash.
func (c canon) route(path string) canon {
	for segment := range strings.SplitSeq(path, "/") {
		if plain, err := url.PathUnescape(segment); err == nil {
			c = c.text('/', plain)
		} else {
			c = c.text('%', segment)
		}
	}
	return c
}

func (c canon) query(query string, ignore []string) canon {
	fields, err := queryFields(query)
	if err != nil {
		return c.text('q', query)
	}
	return c.fields(fields, ignore)
}

// target adds the path and query twice: as the client sent them, and as outer
// middleware such as http.StripPrefix has left them. Either may hold the difference.
func (c canon) target(r *http.Request, ignore []string) canon {
	path, query := r.URL.EscapedPath(), r.URL.RawQuery
	start := len(c)
	c = c.text('T', "").route(path).query(query, ignore)

	sentPath, sentQuery, _ := strings.Cut(r.RequestURI, "?")
	if r.RequestURI == "" || sentPath == path && sentQuery == query {
		return append(c, c[start:]...)
	}
	if !strings.HasPrefix(sentPath, "/") { // the absolute form, as sent to a proxy
		if u, err := url.ParseRequestURI(sentPath); err == nil {
			sentPath = u.EscapedPath()
		}
	}
	return c.text('T', "").route(sentPath).query(sentQuery, ignore)
}

// fingerprint digests the method, path, query and body of r by their meaning.
func fingerprint(r *http.Request, body []byte, ignore []string) ([]byte, error) {
	c := make(canon, 0, 512).text('M', r.Method).target(r, ignore).text('B', "")
	c, err := c.body(r, body, ignore)
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(c)
	return sum[:], nil
}

func (c canon) body(r *http.Request, body []byte, ignore []string) (canon, error) {
	mediaType, params := contentType(r.Header)
	parsed := formParsed(r, mediaType, body)
	switch {
	case parsed:
	case bodyTaken(r, body):
		return nil, errBodyTaken
	case len(body) == 0:
		return c, nil
	}

	encoded := false
	for _, coding := range r.Header["Content-Encoding"] {
		if coding = strings.ToLower(coding); coding != "" && coding != "identity" {
			c, encoded = c.text('e', coding), true
		}
	}
	boundary := params["boundary"]
	delete(params, "boundary")
	c = c.text('t', mediaType).params(params)

	// curl -d labels anything a form. Read as one, {"a":"1+1"} would equal {"a":"1 1"}.
	mislabelled := mediaType == urlencodedType && startsLikeDocument(body)
	switch {
	case mislabelled, mediaType == "application/json", mediaType == "text/json", strings.HasSuffix(mediaType, "+json"):
		if sum, ok := jsonDigest(body, ignore); ok {
			return c.bytes('J', sum[:]), nil
		}
	case parsed, mediaType == multipartType, mediaType == urlencodedType && !encoded:
		fields, err := formFields(r, body)
		if err == nil {
			return c.text('F', "").fields(fields, ignore), nil
		}
		if parsed {
			return nil, errors.Join(errBodyTaken, err)
		}
	}
	return c.text('b', boundary).digest('R', body), nil
}

// contentType returns a malformed or repeated Content-Type as it came, marked so
// that it is taken for no known type.
func contentType(h http.Header) (string, map[string]string) {
	lines := h["Content-Type"]
	if len(lines) == 0 {
		return "", nil
	}
	if !slices.ContainsFunc(lines, func(line string) bool { return line != lines[0] }) {
		if lines[0] == "application/json" { // spares the hot path a map
			return lines[0], nil
		}
		if mediaType, params, err := mime.ParseMediaType(lines[0]); err == nil {
			return mediaType, params
		}
	}
	return strings.Join(lines, "\n") + "\n", nil
}

func startsLikeDocument(body []byte) bool {
	body = bytes.TrimLeft(body, " \t\r\n\ufeff")
	return len(body) > 0 && strings.IndexByte(`{["<`, body[0]) >= 0
}
