# Sourced by the other scripts, which then run in the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=${VENV:-.venv}
[[ $VENV == /* ]] || VENV=$PWD/$VENV
TOOLS=${TOOLS:-$PWD/.matrix} # drivers, other environments and peers
export PIP_DISABLE_PIP_VERSION_CHECK=1

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the Debian packages that are missing.
debian() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install this system's counterparts of the Debian packages ${missing[*]}." >&2
    return 1
  fi
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_forge NAME SPEC...: makes $TOOLS/NAME, once.
conda_forge() {
  local prefix=$TOOLS/$1
  shift
  [[ -f $prefix/.complete ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "This needs conda-forge's $*. Install micromamba, and run it again." >&2
    return 1
  fi
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  touch "$prefix/.complete"
}

# environment FOLDER EXTRAS [PACKAGE...]: a virtual environment with the checkout in it, kept up to date.
environment() {
  local folder=$1 extras=$2 python=${PYTHON:-python3}
  local stamp=$folder/.installed-${extras:-plain}
  shift 2
  [[ $stamp -nt pyproject.toml ]] && return
  if [[ ! -x $folder/bin/pip ]]; then
    "$python" -c 'import ensurepip' 2>/dev/null || debian python3-venv
    "$python" -m venv "$folder"
  fi
  echo "Installing cera-wgpu${extras:+[$extras]} in $folder"
  "$folder/bin/pip" install --quiet --editable ".${extras:+[$extras]}" "$@"
  touch "$stamp"
}

# Mesa's drivers include lavapipe, which runs on the CPU.
vulkan_driver() {
  [[ $OSTYPE == linux* && -z ${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-} ]] || return 0
  if ! compgen -G '/usr/share/vulkan/icd.d/*.json' >/dev/null && ! compgen -G '/etc/vulkan/icd.d/*.json' >/dev/null; then
    echo "Installing Mesa's Vulkan drivers"
    debian mesa-vulkan-drivers libvulkan1
  elif [[ $(/sbin/ldconfig -p) != *libvulkan.so.1* ]]; then
    debian libvulkan1
  fi
}

# Makes lavapipe from Mesa 26 the only Vulkan driver.
mesa_26() {
  conda_forge mesa-26 mesa-lavapipe=26
  VK_ICD_FILENAMES=$(echo "$TOOLS"/mesa-26/share/vulkan/icd.d/lvp_icd.*.json)
  export VK_ICD_FILENAMES
}
