// Package web tests the middleware with other people's routers, middleware,
// clients and browsers.
package web

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend/memory"
	"github.com/oncekey/oncekey/httpadapter"
)

type wrapper = func(http.Handler) http.Handler

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func protect(t *testing.T, o httpadapter.Options) wrapper {
	t.Helper()
	store, err := oncekey.New(memory.New(), oncekey.Options{})
	must(t, err)
	t.Cleanup(func() { _ = store.Close() })
	o.Scope = httpadapter.SharedScope
	once, err := httpadapter.Middleware(store, o)
	must(t, err)
	return once
}

func serve(t *testing.T, h http.Handler) *httptest.Server {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return s
}

type answer struct {
	status int
	body   string
}

// post sends a form with a key. header is names and values in turn.
func post(t *testing.T, url, key, form string, header ...string) (answer, http.Header) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(form))
	must(t, err)
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	req.Header.Set("Idempotency-Key", key)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(t, err)
	return answer{resp.StatusCode, string(body)}, resp.Header
}

func replayed(h http.Header) bool { return h.Get("Idempotent-Replayed") == "true" }
