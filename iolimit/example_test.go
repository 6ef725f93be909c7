package iolimit_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/atomicbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
	"github.com/tokenbucket-go/tokenbucket/iolimit"
	"github.com/tokenbucket-go/tokenbucket/sharded"
)

func Example() {
	ctx, download := context.Background(), strings.NewReader("at most a megabyte a second")

	bandwidth := tokenbucket.Must(atomicbucket.New(tokenbucket.PerSecond(1<<20, 64<<10)))
	if _, err := io.Copy(os.Stdout, iolimit.NewReader(ctx, download, bandwidth)); err != nil {
		log.Fatal(err)
	}
	// Output: at most a megabyte a second
}

// All downloads of one client share its bandwidth.
func Example_bandwidthPerClient() {
	video := strings.NewReader("at most a megabyte a second for each client")

	bandwidth := tokenbucket.Must(sharded.New[netip.Addr](tokenbucket.PerSecond(1<<20, 64<<10)))
	getClientAddr := httplimit.ClientAddr()
	download := func(w http.ResponseWriter, r *http.Request) {
		content := io.NewSectionReader(video, 0, video.Size())
		throttled := iolimit.NewReadSeeker(r.Context(), content, bandwidth.Bucket(getClientAddr(r)))
		http.ServeContent(w, r, "video.mp4", time.Time{}, throttled)
	}

	w := httptest.NewRecorder()
	download(w, httptest.NewRequest(http.MethodGet, "/", nil))
	fmt.Println(w.Body)
	// Output: at most a megabyte a second for each client
}
