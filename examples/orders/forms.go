package main

import (
	"crypto/rand"
	_ "embed"
	"fmt"
	"html/template"
	"net/http"
	"strconv"
	"strings"

	"github.com/oncekey/oncekey/httpadapter"
)

const visitorCookie = "visitor"

var (
	//go:embed page.html
	pageSource string
	page       = template.Must(template.New("").Funcs(template.FuncMap{"token": httpadapter.FormTokenField}).Parse(pageSource))
)

// view is a confirmation if Done is set, and else the forms.
type view struct {
	Done, Mistake string
	Order         order
}

func render(w http.ResponseWriter, status int, v view) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	// Not no-store, under which the Back button would fetch a new token.
	w.Header().Set("Cache-Control", "private, no-cache")
	w.WriteHeader(status)
	_ = page.Execute(w, v) // fails only when the client has gone
}

// home starts the session, because a form's scope must exist before it is sent.
func (s *shop) home(w http.ResponseWriter, r *http.Request) {
	if customer(r) == "" {
		http.SetCookie(w, &http.Cookie{Name: visitorCookie, Value: rand.Text(), HttpOnly: true, SameSite: http.SameSiteLaxMode})
	}
	render(w, http.StatusOK, view{Order: order{Item: "book", Quantity: 1}})
}

// submit answers in place, with no redirect, so that a refresh sends the form again.
func (s *shop) submit(w http.ResponseWriter, r *http.Request) {
	o := order{Customer: customer(r), Item: r.PostFormValue("item")}
	o.Quantity, _ = strconv.Atoi(strings.TrimSpace(r.PostFormValue("quantity"))) // check refuses the zero
	if err := o.check(); err != nil {
		render(w, http.StatusUnprocessableEntity, view{Mistake: err.Error(), Order: o})
		return
	}
	if err := s.place(r.Context(), &o); err != nil {
		fail(w, err)
		return
	}
	render(w, http.StatusOK, view{Done: fmt.Sprintf("Order %d is placed: %d × %s.", o.ID, o.Quantity, o.Item)})
}

func (s *shop) sync(w http.ResponseWriter, _ *http.Request) {
	render(w, http.StatusOK, view{Done: fmt.Sprintf("Your account is synced. That was sync number %d in this shop.", s.syncs.Add(1))})
}
