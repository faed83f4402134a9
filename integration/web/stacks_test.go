package web

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-chi/chi/v5/middleware"
	"github.com/gorilla/csrf"
	"github.com/rs/cors"

	"github.com/oncekey/oncekey/httpadapter"
)

// inBothOrders serves a counting handler with other outside the middleware, and then inside it.
func inBothOrders(t *testing.T, other wrapper, test func(t *testing.T, url string, outside bool)) {
	for name, outside := range map[string]bool{"outside": true, "inside": false} {
		t.Run(name, func(t *testing.T) {
			var runs atomic.Int32
			handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodGet {
					fmt.Fprint(w, csrf.Token(r))
					return
				}
				w.Header().Set("Content-Type", "text/plain")
				w.WriteHeader(http.StatusCreated)
				fmt.Fprint(w, r.PostFormValue("item"), " ", runs.Add(1))
			})
			once := protect(t, httpadapter.Options{IgnoreFields: []string{"gorilla.csrf.Token"}})
			stack := once(other(handler))
			if outside {
				stack = other(once(handler))
			}
			test(t, serve(t, stack).URL, outside)
			equal(t, "runs", runs.Load(), 1)
		})
	}
}

var created = answer{201, "book 1"}

// twice sends one request with each of two values of a header, and returns both answers' headers.
func twice(t *testing.T, url, name, firstValue, secondValue string) (first, second http.Header) {
	t.Helper()
	got, first := post(t, url, "k", "item=book", name, firstValue)
	equal(t, "the first answer", got, created)
	got, second = post(t, url, "k", "item=book", name, secondValue)
	equal(t, "the replay", got, created)
	return first, second
}

func TestCompression(t *testing.T) {
	inBothOrders(t, middleware.Compress(5), func(t *testing.T, url string, _ bool) {
		got, _ := post(t, url, "k", "item=book") // Go's client asks for gzip and decodes it
		equal(t, "the first answer", got, created)
		got, _ = post(t, url, "k", "item=book", "Accept-Encoding", "identity")
		equal(t, "the replay for a client without gzip", got, created)
		_, header := post(t, url, "k", "item=book", "Accept-Encoding", "gzip")
		equal(t, "the coding for a client that takes gzip", header.Get("Content-Encoding"), "gzip")
	})
}

func TestCORS(t *testing.T) {
	const a, b = "https://a.example", "https://b.example"
	inBothOrders(t, cors.New(cors.Options{AllowedOrigins: []string{a, b}}).Handler, func(t *testing.T, url string, outside bool) {
		_, header := twice(t, url, "Origin", a, b)
		equal(t, "the allowed origin", fmt.Sprint(header.Values("Access-Control-Allow-Origin")), fmt.Sprint([]string{map[bool]string{true: b, false: a}[outside]}))
		equal(t, "Vary", fmt.Sprint(header.Values("Vary")), "[Origin]")
	})
}

func TestRequestID(t *testing.T) {
	requestID := func(next http.Handler) http.Handler {
		return middleware.RequestID(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("X-Request-Id", middleware.GetReqID(r.Context()))
			next.ServeHTTP(w, r)
		}))
	}
	inBothOrders(t, requestID, func(t *testing.T, url string, outside bool) {
		_, header := twice(t, url, "X-Request-Id", "one", "two")
		equal(t, "the replay's id", header.Get("X-Request-Id"), map[bool]string{true: "two", false: "one"}[outside])
	})
}

func TestTimeouts(t *testing.T) {
	for _, timeout := range []wrapper{
		middleware.Timeout(time.Minute),
		func(next http.Handler) http.Handler { return http.TimeoutHandler(next, time.Minute, "") },
	} {
		inBothOrders(t, timeout, func(t *testing.T, url string, _ bool) { twice(t, url, "User-Agent", "a", "b") })
	}
}

func TestBodyLimit(t *testing.T) {
	limit := func(next http.Handler) http.Handler {
		return http.MaxBytesHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.ContentLength > 100 {
				w.WriteHeader(http.StatusRequestEntityTooLarge)
				return
			}
			next.ServeHTTP(w, r)
		}), 100)
	}
	inBothOrders(t, limit, func(t *testing.T, url string, _ bool) {
		got, _ := post(t, url, "large", "item="+strings.Repeat("x", 100))
		equal(t, "a large body", got.status, 413)
		twice(t, url, "User-Agent", "a", "b")
	})
}

// gorilla/csrf parses the form, and masks its token anew for each page.
func TestCSRF(t *testing.T) {
	inBothOrders(t, csrf.Protect([]byte(rand.Text()), csrf.Secure(false)), func(t *testing.T, site string, _ bool) {
		var cookie string
		token := func() string {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, site, nil)
			must(t, err)
			req.Header.Set("Cookie", cookie)
			resp, err := http.DefaultClient.Do(req)
			must(t, err)
			defer resp.Body.Close()
			for _, c := range resp.Cookies() {
				cookie = c.Name + "=" + c.Value
			}
			masked, err := io.ReadAll(resp.Body)
			must(t, err)
			return "&gorilla.csrf.Token=" + url.QueryEscape(string(masked))
		}
		send := func(form string) answer {
			got, _ := post(t, site, "k", form, "Cookie", cookie)
			return got
		}
		equal(t, "with no token", send("item=book").status, 403)
		equal(t, "the first answer", send("item=book"+token()), created)
		equal(t, "the replay", send("item=book"+token()), created)
		equal(t, "another form", send("item=pen"+token()).status, 422)
	})
}
