package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/httpadapter"
)

type order struct {
	ID       int    `json:"id"`
	Customer string `json:"customer"`
	Item     string `json:"item"`
	Quantity int    `json:"quantity"`
}

// shop stands for the database and payment provider that all instances share.
type shop struct {
	charge func()

	mu     sync.Mutex // guards orders
	orders []order
}

func (s *shop) routes(store *oncekey.Store) (http.Handler, error) {
	once, err := httpadapter.Middleware(store, httpadapter.Options{Scope: customer, Required: true})
	if err != nil {
		return nil, err
	}
	// Here a duplicate waits for the first request's answer, instead of getting 409.
	patiently, err := httpadapter.Middleware(store, httpadapter.Options{Scope: customer, Required: true, Wait: 10 * time.Second})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /orders", once(http.HandlerFunc(s.create)))
	mux.Handle("POST /checkout", patiently(http.HandlerFunc(s.create)))
	mux.HandleFunc("GET /orders", s.list)
	mux.HandleFunc("GET /orders/{id}", s.show)
	return mux, nil
}

// customer believes the name in basic authentication. A real service checks
// credentials first, outside the middleware.
func customer(r *http.Request) string {
	name, _, _ := r.BasicAuth()
	return name
}

// create knows nothing of keys or repeats.
func (s *shop) create(w http.ResponseWriter, r *http.Request) {
	var o order
	if err := json.NewDecoder(r.Body).Decode(&o); err != nil || o.Item == "" || o.Quantity < 1 {
		http.Error(w, "Send an order such as "+oneBook, http.StatusBadRequest)
		return
	}
	o.Customer = customer(r)
	o = s.place(o)
	w.Header().Set("Location", fmt.Sprintf("/orders/%d", o.ID))
	writeJSON(w, http.StatusCreated, o)
}

func (s *shop) list(w http.ResponseWriter, r *http.Request) {
	writeJSON(w, http.StatusOK, s.ordersOf(customer(r)))
}

func (s *shop) show(w http.ResponseWriter, r *http.Request) {
	for _, o := range s.ordersOf(customer(r)) {
		if strconv.Itoa(o.ID) == r.PathValue("id") {
			writeJSON(w, http.StatusOK, o)
			return
		}
	}
	http.NotFound(w, r)
}

func (s *shop) place(o order) order {
	s.charge()
	s.mu.Lock()
	defer s.mu.Unlock()
	o.ID = len(s.orders) + 1
	s.orders = append(s.orders, o)
	return o
}

func (s *shop) ordersOf(name string) []order {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := []order{}
	for _, o := range s.orders {
		if o.Customer == name {
			found = append(found, o)
		}
	}
	return found
}

func writeJSON[T order | []order](w http.ResponseWriter, status int, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // fails only when the client has gone
}
