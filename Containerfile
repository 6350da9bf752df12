# For those who build with a container engine. `make image` needs none.
FROM rust:1.96 AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /src
COPY . .
RUN make static

FROM scratch
COPY --from=build /src/target/dist/witgate /witgate
USER 65532:65532
ENTRYPOINT ["/witgate"]
