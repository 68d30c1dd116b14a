# shellcheck shell=bash
# Installs what the demo, the tests and the benchmark need, once, and puts it on PATH. Source it from the project's root.

TOOLS=${MODELCACHE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/modelcache-tools}
PATH=$TOOLS/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
mkdir -p "$TOOLS/bin"

die() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

debian_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  have apt-get || die "install these with your package manager, then run this again: $*"
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing $*" >&2
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

need_rust() {
  have cc || debian_packages gcc libc6-dev
  have curl || debian_packages curl ca-certificates
  have cargo && return
  echo "Installing Rust" >&2
  curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path --profile minimal -c clippy,rustfmt
}

need_micromamba() {
  have micromamba && return
  local platform=linux-64
  [[ $(uname -m) != aarch64 ]] || platform=linux-aarch64
  [[ $(uname -s) != Darwin ]] || platform=osx-$(uname -m | sed 's/x86_//')
  curl -fsSL -o "$TOOLS/micromamba.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform"
  chmod +x "$TOOLS/micromamba.part"
  mv "$TOOLS/micromamba.part" "$TOOLS/bin/micromamba"
}

conda_tool() { # package with its version, then the programs to take from it
  local package=$1 prefix=$TOOLS/conda/${1//[=*]/-} program
  shift
  if [[ ! -e $prefix/.installed ]]; then
    need_micromamba
    echo "Installing $package" >&2
    rm -rf "$prefix"
    micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "$package" >/dev/null
    touch "$prefix/.installed"
  fi
  for program in "$@"; do ln -sfn "$prefix/bin/$program" "$TOOLS/bin/$program"; done
}

# conda-forge does not build Kubernetes, CoreDNS or ORAS for arm64 Linux, so there they come from their makers.
is_arm_linux() { [[ $(uname -sm) == "Linux aarch64" ]]; }

upstream_tool() { # program, its version, then the URL of the program or of a gzipped tar that has it
  local prefix=$TOOLS/upstream/$1-$2
  if [[ ! -e $prefix/.installed ]]; then
    echo "Installing $1 $2" >&2
    mkdir -p "$prefix"
    curl -fsSL -o "$prefix/download" "$3"
    if [[ $3 == *gz ]]; then tar -xzf "$prefix/download" -C "$prefix" "$1"; else mv "$prefix/download" "$prefix/$1"; fi
    rm -f "$prefix/download"
    chmod +x "$prefix/$1"
    touch "$prefix/.installed"
  fi
  ln -sfn "$prefix/$1" "$TOOLS/bin/$1"
}

python_tool() { # packages with their versions, the program to take from them, and optionally another name for that
  local name=${1// /+} packages
  local prefix=$TOOLS/python/${name//==/-}
  read -ra packages <<<"$1"
  if [[ ! -e $prefix/.installed ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || debian_packages python3 python3-venv
    echo "Installing $1" >&2
    python3 -m venv --clear "$prefix"
    "$prefix/bin/pip" install -q --no-compile "${packages[@]}"
    touch "$prefix/.installed"
  fi
  # A link to a venv's Python would not find the venv.
  printf '#!/bin/sh\nexec "%s" "$@"\n' "$prefix/bin/$2" >"$prefix/run-$2"
  chmod +x "$prefix/run-$2"
  if (($# > 2)); then ln -sfn "$prefix/run-$2" "$TOOLS/bin/$3"; else ln -sfn "$prefix/bin/$2" "$TOOLS/bin/$2"; fi
}

# Unpacked and not installed, since installing would start it as a service.
debian_server() { # package, then the program to take from it
  [[ -x $TOOLS/bin/$2 ]] && return
  have apt-get || { have "$2" && return; } || die "install $1 with your package manager, then run this again"
  echo "Unpacking $1" >&2
  local folder=$TOOLS/debian/$1
  mkdir -p "$folder"
  (cd "$folder" && { apt-get download -qq "$1" || { apt-get update -qq && apt-get download -qq "$1"; }; } && dpkg -x ./*.deb .) 2>/dev/null ||
    die "cannot download $1; run apt-get update"
  local program=$folder/usr/bin/$2
  [[ -e $program ]] || program=$folder/usr/sbin/$2
  ln -sfn "$program" "$TOOLS/bin/$2"
}

need_azurite() {
  local prefix=$TOOLS/npm/azurite-3.37.0
  have npm || conda_tool nodejs=22 node npm
  if [[ ! -e $prefix/.installed ]]; then
    echo "Installing azurite" >&2
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$prefix" azurite@3.37.0
    touch "$prefix/.installed"
  fi
  ln -sfn "$prefix/node_modules/.bin/azurite-blob" "$TOOLS/bin/azurite-blob"
}

# The latest release, built from git history. Its source lies beside the binary, as `source/`.
need_release() {
  local commit prefix
  commit=$(<tests/released-commit)
  prefix=$TOOLS/release/$commit
  if [[ ! -e $prefix/.installed ]]; then
    git cat-file -e "$commit" 2>/dev/null || die "the upgrade tests need the commit $commit; run git fetch --unshallow"
    echo "Building the release $commit" >&2
    rm -rf "$prefix"
    mkdir -p "$prefix/source"
    git archive "$commit" | tar -x -C "$prefix/source"
    (cd "$prefix/source" && CARGO_INCREMENTAL=0 cargo build --quiet --locked --package modelcache --target-dir ../target)
    mv "$prefix/target/debug/modelcache" "$prefix/modelcache"
    rm -rf "$prefix/target"
    touch "$prefix/.installed"
  fi
  ln -sfn "$prefix/modelcache" "$TOOLS/bin/modelcache-released"
}

need_buf() { conda_tool buf=1.66 buf; }
need_grpcurl() { conda_tool grpcurl=1.9 grpcurl; }
need_hf() { python_tool huggingface_hub==2.8.0 hf; }
need_helm() { conda_tool kubernetes-helm=4.2 helm; }
need_llama_cpp() { conda_tool 'llama.cpp=9222=cpu*' llama-server llama-cli; }
need_transformers() { python_tool "transformers==5.27.1 huggingface_hub==2.8.0" python transformers-python; }

need_linters() {
  need_rust
  need_helm
  need_buf
  conda_tool shellcheck=0.11 shellcheck
  conda_tool cargo-deny=0.19 cargo-deny
  python_tool ruff==0.14.0 ruff
}

need_pytorch() {
  have g++ || debian_packages g++
  conda_tool ninja=1.13 ninja
  conda_tool pytorch-cpu=2.14
  ln -sfn "$TOOLS/conda/pytorch-cpu-2.14/bin/python" "$TOOLS/bin/torch-python"
}

need_promtool() { debian_server prometheus promtool; }
need_minio() { conda_tool minio-server=2025.01 minio; }
# It brings the clouds' own SDKs along, which the tests upload with. boto3 needs awscrt for most CRCs.
need_kserve_storage() { python_tool "kserve-storage==0.21.0 awscrt==0.38.3" python kserve-python; }

need_origin_servers() {
  need_minio
  need_azurite
  need_kserve_storage
  python_tool gcp-storage-emulator==2026.7.19 gcp-storage-emulator
  if is_arm_linux; then
    upstream_tool oras 1.2.3 https://github.com/oras-project/oras/releases/download/v1.2.3/oras_1.2.3_linux_arm64.tar.gz
  else
    conda_tool oras=1.2 oras
  fi
  debian_server docker-registry docker-registry
  debian_server tinyproxy-bin tinyproxy
  have openssl || debian_packages openssl
}

# The libraries that write weight files, and the packers that can be installed.
need_packers() {
  local version
  python_tool "gguf==0.19.0 onnx==1.24.0 oras==0.2.43 safetensors==0.8.0" python weights-python
  for version in 0.1.4 0.1.13 1.2.1; do python_tool "olot==$version" python "olot-$version-python"; done
  conda_tool 'ollama=0.24.0=cpu*' ollama
}

# CycloneDX's own library checks a document against the schema.
need_signing_tools() {
  python_tool "model-signing==1.1.1 certifi pyopenssl blake3" model_signing
  python_tool "cyclonedx-python-lib==11.14.0 jsonschema referencing" python cyclonedx-python
  conda_tool cosign=3.0 cosign
}

need_cluster_tools() {
  debian_packages containerd containernetworking-plugins etcd-server iproute2 iptables nftables conntrack \
    busybox-static buildah openssl binutils
  # Debian's runc 1.1 keeps a volume's read-only flag, which every current one clears.
  conda_tool runc=1.4 runc
  if is_arm_linux; then
    local program
    for program in kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl; do
      upstream_tool "$program" 1.34.3 "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/$program"
    done
    upstream_tool coredns 1.8.4 https://github.com/coredns/coredns/releases/download/v1.8.4/coredns_1.8.4_linux_arm64.tgz
  else
    conda_tool kubernetes-server=1.34 kube-apiserver kube-controller-manager kube-scheduler
    conda_tool kubernetes-node=1.34 kubelet kube-proxy
    conda_tool kubernetes-client=1.34 kubectl
    conda_tool coredns=1.8 coredns
  fi
  need_llama_cpp
  need_pytorch
}
