package httpadapter_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend/memory"
	"github.com/oncekey/oncekey/httpadapter"
)

func ExampleMiddleware() {
	orders := 0
	createOrder := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		orders++
		fmt.Fprint(w, "order ", orders)
	})
	userID := func(*http.Request) string { return "alice" } // as your authentication found
	mux := http.NewServeMux()

	store, err := oncekey.New(memory.New(), oncekey.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	once, err := httpadapter.Middleware(store, httpadapter.Options{Scope: userID})
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("POST /orders", once(createOrder))

	for _, key := range []string{"a", "a", "b"} {
		r, w := httptest.NewRequest(http.MethodPost, "/orders", strings.NewReader("one book")), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", key)
		mux.ServeHTTP(w, r)
		fmt.Println(w.Body, w.Header()["Idempotent-Replayed"])
	}
	// Output:
	// order 1 []
	// order 1 [true]
	// order 2 []
}
