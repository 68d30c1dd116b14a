name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  build:
    needs: test
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version of the crates and of the chart
        run: |
          grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -qx "version: ${GITHUB_REF_NAME#v}" charts/modelcache/Chart.yaml
          grep -qx "appVersion: ${GITHUB_REF_NAME#v}" charts/modelcache/Chart.yaml
      - name: Build and push the image, and pack its binary
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker build --tag "$image" .
          docker push "$image"
          docker cp "$(docker create "$image")":/usr/local/bin/modelcache modelcache
          tar -czf "modelcache-${GITHUB_REF_NAME#v}-linux-$ARCH.tar.gz" modelcache LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.arch }}
          path: modelcache-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Publish the image, the chart and the binaries
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}

          sed -i "s|^  repository: modelcache$|  repository: $repository|" charts/modelcache/values.yaml
          helm package charts/modelcache --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/modelcache-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"

          (cd dist && sha256sum -- * >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
