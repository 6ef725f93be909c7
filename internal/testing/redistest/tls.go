package redistest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// StartTLS starts a server that also accepts TLS at tlsAddr, and returns a
// configuration that trusts its certificate.
func StartTLS(tb testing.TB) (s *Server, tlsAddr string, config *tls.Config) {
	tb.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(tb, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(tb, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.ParseIP(host)}}
	certificateDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(tb, err)

	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateDER}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})...)
	file := filepath.Join(tb.TempDir(), "server.pem")
	require.NoError(tb, os.WriteFile(file, text, 0o600))
	config = &tls.Config{RootCAs: x509.NewCertPool()}
	require.True(tb, config.RootCAs.AppendCertsFromPEM(text))

	s = startServer(tb, nil, func() []string {
		port := allocatePort()
		tlsAddr = net.JoinHostPort(host, port)
		return []string{"tls-port " + port, "tls-auth-clients no", "tls-cert-file " + strconv.Quote(file), "tls-key-file " + strconv.Quote(file)}
	})
	return s, tlsAddr, config
}
