#!/bin/sh
# Make FOLDER/python: an Arm Python with our dependencies and the oldest torch, run by qemu-aarch64.
# It needs Debian 12 and its package qemu-user. Nothing is installed outside the folder.
set -eu
folder=$(realpath -m "$1")
command -v qemu-aarch64 > /dev/null || { echo "This needs qemu-aarch64: apt-get install qemu-user"; exit 1; }
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial" "$folder/system"

# With no package counted as installed, apt fetches all that Python needs.
for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null \
        -o Dir::State::Lists="$folder/apt/lists" -o Dir::Cache="$folder/apt" -o Debug::NoLocking=1 "$@"
}
for_arm update
for_arm install --yes --download-only --no-install-recommends python3.11 libstdc++6
find "$folder/apt/archives" -name '*.deb' -exec dpkg --extract {} "$folder/system" \;

# Code outside a folder called site-packages would be taken for the user's, and looked into.
# pip would choose the dependencies of this machine, CUDA's among them, so they are listed.
install="${PYTHON:-python3} -m pip install --quiet --no-deps --target $folder/site-packages"
$install --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    "torch==2.9.*" "hydra-core<1.4" "omegaconf<2.4" "mpmath<1.4" chardet cloudpickle colorama filelock fsspec jinja2 \
    lxml markupsafe networkx numpy packaging portalocker pyyaml regex sacrebleu safetensors sympy \
    tabulate threadpoolctl tqdm typing_extensions xxhash
$install "antlr4-python3-runtime==4.9.*"  # pure Python, without a wheel

cat > "$folder/python" << END
#!/bin/sh
export PYTHONHOME="$folder/system/usr" PYTHONPATH="$folder/site-packages:\${PYTHONPATH:-}"
exec qemu-aarch64 -cpu neoverse-n1 -L "$folder/system" "$folder/system/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
