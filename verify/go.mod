module github.com/tokenbucket-go/tokenbucket/verify

go 1.27

require (
	github.com/anishathalye/porcupine v1.3.1
	github.com/stretchr/testify v1.12.1
	github.com/tokenbucket-go/tokenbucket v0.0.0-00010101000000-000000000000
	pgregory.net/rapid v1.3.0
)

require (
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/sync v0.25.0 // indirect
)

replace github.com/tokenbucket-go/tokenbucket => ../
