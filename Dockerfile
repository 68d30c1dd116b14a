# The image holds the binary, the libraries that it links, and root certificates. It has no shell.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package modelcache && scripts/image-root target/release/modelcache /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/modelcache"]
