package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/oncekey/oncekey/backend"
	"github.com/oncekey/oncekey/httpadapter"
)

const oneBook = `{"item":"book","quantity":1}`

// tour sends two instances the requests that make a naive API charge twice.
func tour(ctx context.Context, out io.Writer, engine backend.Backend, orders ledger) (err error) {
	charging := make(chan struct{}, 1)
	var provider sync.Mutex // held to make a payment hang
	s := &shop{ledger: orders, charge: func() {
		select {
		case charging <- struct{}{}:
		default:
		}
		provider.Lock()
		defer provider.Unlock()
		time.Sleep(50 * time.Millisecond)
	}}
	var urls [2]string
	for i := range urls {
		in, startErr := start("127.0.0.1:0", engine, s)
		if startErr != nil {
			return startErr
		}
		defer func() { err = errors.Join(err, in.stop()) }()
		urls[i] = in.url
	}
	a, b := urls[0], urls[1]
	c := &client{http: http.Client{Transport: &http.Transport{}, Timeout: 30 * time.Second}, name: "alice-" + rand.Text()}
	defer c.http.CloseIdleConnections()
	count := func() int {
		placed, countErr := orders.ordersOf(ctx, c.name)
		err = errors.Join(err, countErr)
		return len(placed)
	}
	show := func(step, got string) {
		fmt.Fprintf(out, "%-30s %-57s orders: %d\n", step, got, count())
	}
	// hang starts a request, and returns once it is stuck in its payment.
	hang := func(url, key string) <-chan string {
		provider.Lock()
		select {
		case <-charging: // from an earlier step
		default:
		}
		got := make(chan string, 1)
		go func() { got <- c.post(ctx, url, key, oneBook) }()
		select {
		case <-charging:
		case early := <-got:
			got <- early
		}
		return got
	}

	fmt.Fprint(out, "Two instances, A and B, keep their records in one place.\n\n")
	show("A first request, to A", c.post(ctx, a+"/orders", "1", oneBook))
	show("The same again, to B", c.post(ctx, b+"/orders", "1", oneBook))
	show("The same key, a changed body", c.post(ctx, b+"/orders", "1", `{"item":"book","quantity":9}`))

	crowd := make([]string, 50)
	var wg sync.WaitGroup
	for i := range crowd {
		wg.Go(func() { crowd[i] = c.post(ctx, urls[i%2]+"/checkout", "2", oneBook) })
	}
	wg.Wait()
	show("50 at once, to A and B", tally(crowd))

	first := hang(a+"/orders", "3")
	show("A repeat while A is busy", c.post(ctx, b+"/orders", "3", oneBook))
	provider.Unlock()
	show("  then A finishes", <-first)

	first = hang(a+"/checkout", "4")
	time.AfterFunc(200*time.Millisecond, provider.Unlock)
	show("A repeat that waits for A", c.post(ctx, b+"/checkout", "4", oneBook))
	show("  and A's own caller", <-first)

	fmt.Fprintf(out, "\n%d requests with 4 keys made %d orders.\n", c.sent, count())
	return errors.Join(err, c.err)
}

func tally(answers []string) string {
	counts := map[string]int{}
	for _, answer := range answers {
		counts[answer]++
	}
	var parts []string
	for _, answer := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d x %s", counts[answer], answer))
	}
	return strings.Join(parts, "; ")
}

type client struct {
	http http.Client
	name string // new, so that this run's keys don't meet those of an earlier one

	mu   sync.Mutex // guards the rest
	sent int
	err  error
}

// post sends an order and describes the answer.
func (c *client) post(ctx context.Context, url, key, body string) string {
	got, err := c.send(ctx, url, key, body)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sent++
	if err != nil {
		c.err = err
		return "no answer"
	}
	return got
}

func (c *client) send(ctx context.Context, url, key, body string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	req.SetBasicAuth(c.name, "")
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Idempotency-Key", key)
	resp, err := c.http.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()

	if resp.StatusCode != http.StatusCreated {
		var p httpadapter.Problem
		err = json.NewDecoder(resp.Body).Decode(&p)
		return fmt.Sprintf("%d %s", resp.StatusCode, p.Title), err
	}
	var o order
	err = json.NewDecoder(resp.Body).Decode(&o)
	got := fmt.Sprintf("%d order %d", resp.StatusCode, o.ID)
	if resp.Header.Get("Idempotent-Replayed") == "true" {
		got += ", replayed"
	}
	return got, err
}
