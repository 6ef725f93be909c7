package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"unicode/utf8"

	"github.com/tokenbucket-go/tokenbucket"
)

// anonymous is the tier of clients that are known only by their address.
const anonymous = "anonymous"

// plans maps each client to its tier.
type plans struct {
	path       string
	perAddress tokenbucket.Limit
	tiers      *tokenbucket.Tiers
	current    atomic.Pointer[planFile]
}

type planFile struct {
	Tiers map[string]tokenbucket.Limit `json:"tiers"`
	Keys  map[string]string            `json:"keys"` // each API key's tier
}

func newPlans(path string, perAddress tokenbucket.Limit, newStore storeFactory) (*plans, error) {
	p := &plans{path: path, perAddress: perAddress}
	file, err := p.readFile()
	if err != nil {
		return nil, err
	}
	p.current.Store(file)
	p.tiers, err = tokenbucket.NewTiers(file.Tiers, p.getTier, newStore)
	return p, err
}

// accountPrefix prevents an API key from colliding with an address.
const accountPrefix = "account/"

// getAccount returns "" for an unknown API key, so that such requests
// share the bucket of the client address.
func (p *plans) getAccount(r *http.Request) string {
	key := r.Header.Get("X-API-Key")
	if _, known := p.current.Load().Keys[key]; !known {
		return ""
	}
	return accountPrefix + key
}

func (p *plans) getTier(_ context.Context, client string) (string, error) {
	if key, ok := strings.CutPrefix(client, accountPrefix); ok {
		return cmp.Or(p.current.Load().Keys[key], anonymous), nil // it may just have been revoked
	}
	return anonymous, nil
}

// reload adds the new tiers, moves the clients, and only then removes the old
// tiers, so that no request resolves to a missing tier.
func (p *plans) reload() error {
	file, err := p.readFile()
	if err != nil {
		return err
	}
	merged := maps.Clone(p.current.Load().Tiers)
	maps.Copy(merged, file.Tiers)
	if err := p.tiers.Update(merged); err != nil {
		return err
	}
	p.current.Store(file)
	return p.tiers.Update(file.Tiers)
}

func (p *plans) readFile() (*planFile, error) {
	file := &planFile{Tiers: map[string]tokenbucket.Limit{}}
	if p.path != "" {
		data, err := os.ReadFile(p.path)
		if err != nil {
			return nil, err
		}
		if file, err = parsePlans(data); err != nil {
			return nil, fmt.Errorf("%s: %w", p.path, err)
		}
	}
	file.Tiers[anonymous] = p.perAddress
	return file, nil
}

func parsePlans(data []byte) (*planFile, error) {
	if !utf8.Valid(data) {
		return nil, errors.New("the file is not valid UTF-8: save it in that encoding")
	}
	var file planFile
	// Unmarshal rejects a duplicate name. Some Windows editors prepend a byte order mark.
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &file, json.MatchCaseInsensitiveNames(true)); err != nil {
		return nil, err
	}
	if len(file.Tiers) == 0 || file.Keys == nil {
		return nil, errors.New(`the file must have both "tiers" and "keys"`)
	}
	if _, isDefined := file.Tiers[anonymous]; isDefined {
		return nil, fmt.Errorf("the tier %q is set by -limit", anonymous)
	}
	for key, tier := range file.Keys {
		if key == "" {
			return nil, errors.New("an API key is empty")
		}
		if _, ok := file.Tiers[tier]; !ok {
			return nil, fmt.Errorf("an API key has the unknown tier %q", tier)
		}
	}
	return &file, nil
}
