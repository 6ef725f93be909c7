// Hello is the smallest rate-limited server.
package main

import (
	"fmt"
	"log"
	"net/http"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func main() {
	// Each client address gets 5 requests a second, in bursts of up to 20. The rest get 429.
	store := tokenbucket.Must(sharded.NewStore(tokenbucket.PerSecond(5, 20)))
	limit := httplimit.Middleware(store)

	http.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "hello")
	})
	log.Fatal(http.ListenAndServe("127.0.0.1:8080", limit(http.DefaultServeMux)))
}
