package httpadapter

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"html/template"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/oncekey/oncekey"
)

const (
	tokenField = "idempotency_key"

	browserWait          = 30 * time.Second
	sameParametersWindow = time.Minute
)

var errTwoTokens = errors.New("the form has two different " + tokenField + " fields")

// FormToken returns Options for forms that contain [FormTokenField]. Each
// rendering of a form takes effect once. scope names the caller, as Options.Scope.
func FormToken(scope func(*http.Request) string) Options {
	o := forBrowsers(scope, tokenKey)
	o.Required = true
	return o
}

// FormTokenField returns a hidden input with a new token, for html/template.
// Call it once for each form that is rendered.
func FormTokenField() template.HTML {
	return template.HTML(`<input type="hidden" name="` + tokenField + `" value="` + rand.Text() + `">`)
}

// SameParameters returns Options for any form, with no change to the page: a
// caller's requests to one route with the same parameters are one request for a
// minute, which is the TTL. Order, empty values and IgnoreFields don't count.
func SameParameters(scope func(*http.Request) string) Options {
	o := forBrowsers(scope, parametersKey)
	o.Fingerprint, o.TTL = NoFingerprint, sameParametersWindow
	return o
}

// OncePerCaller returns Options under which each caller's requests to a route
// take effect once within ttl, whatever they contain. ttl may be oncekey.Forever.
func OncePerCaller(scope func(*http.Request) string, ttl time.Duration) Options {
	o := forBrowsers(scope, func(r *http.Request, _ []byte) (string, error) { return "once:" + routeOf(r), nil })
	o.Fingerprint, o.TTL = NoFingerprint, ttl
	return o
}

// forBrowsers waits, because after a double click a browser shows the second answer.
func forBrowsers(scope func(*http.Request) string, key func(*http.Request, []byte) (string, error)) Options {
	return Options{Scope: scope, Key: key, Wait: browserWait, Outcome: formOutcome, OnProblem: refusePerson}
}

// formOutcome lets a corrected form be sent again.
func formOutcome(status int) oncekey.Outcome {
	switch {
	case status >= 500:
		return oncekey.OutcomeUnknown
	case status >= 400:
		return oncekey.OutcomeNoEffect
	}
	return oncekey.OutcomeDone
}

func tokenKey(r *http.Request, body []byte) (string, error) {
	fields, err := formFields(r, body)
	if err != nil {
		return "", err
	}
	var token string
	for _, f := range fields {
		if f.name != tokenField || f.file || f.value == "" {
			continue
		}
		if token != "" && token != f.value {
			return "", errTwoTokens
		}
		token = f.value
	}
	if token == "" {
		return "", nil
	}
	return "form:" + token, nil
}

// ignoredKey finds Options.IgnoreFields in the context of the request that
// Options.Key gets, since the user sets them after the preset has returned.
type ignoredKey struct{}

func parametersKey(r *http.Request, body []byte) (string, error) {
	ignore, _ := r.Context().Value(ignoredKey{}).([]string)
	c := canon(nil).text('T', routeOf(r))
	if query, err := queryFields(r.URL.RawQuery); err == nil && !hasBareName([]byte(r.URL.RawQuery)) {
		c = c.fields(withoutEmpty(query), ignore)
	} else {
		c = c.query(r.URL.RawQuery, ignore)
	}

	c = c.text('B', "")
	fields, err := formFields(r, body)
	mediaType, _ := contentType(r.Header)
	mislabelled := startsLikeDocument(body) || mediaType == urlencodedType && hasBareName(body)
	if err == nil && len(fields) > 0 && !mislabelled {
		c = c.fields(withoutEmpty(fields), ignore)
	} else if c, err = c.body(r, body, ignore); err != nil {
		return "", err
	}
	sum := sha256.Sum256(c)
	return "params:" + hex.EncodeToString(sum[:]), nil
}

// hasBareName reports whether a parameter lacks "=". A browser sends no field
// like that, so it is content and not an empty value: ?approve, or curl -d 42.
func hasBareName(query []byte) bool {
	for pair := range bytes.SplitSeq(query, []byte("&")) {
		if len(pair) > 0 && bytes.IndexByte(pair, '=') < 0 {
			return true
		}
	}
	return false
}

// withoutEmpty keeps an empty value that holds a place before a later value of
// its name: qty=&qty=1 and qty=1&qty= order different things.
func withoutEmpty(sorted []field) (kept []field) {
	for _, f := range slices.Backward(sorted) {
		if f.value != "" || len(kept) > 0 && kept[len(kept)-1].name == f.name {
			kept = append(kept, f)
		}
	}
	slices.Reverse(kept)
	return kept
}

// routeOf is the method and path in one spelling. If outer middleware has changed
// the path, both count, since either may be what tells two routes apart.
func routeOf(r *http.Request) string {
	route := cleanPath(r.URL)
	if sent, err := url.ParseRequestURI(r.RequestURI); err == nil && cleanPath(sent) != route {
		route = cleanPath(sent) + " " + route
	}
	return r.Method + " " + route
}

func cleanPath(u *url.URL) string {
	segments := strings.Split(u.EscapedPath(), "/")
	for i, segment := range segments {
		plain, _ := url.PathUnescape(segment) // EscapedPath is always valid
		segments[i] = url.PathEscape(plain)
	}
	return path.Clean("/" + strings.Join(segments, "/"))
}
