"""The names under which papers cite the built-in rules and methods."""

RULE_NAMES = {
    "ash-b": "ASH-B",
    "ash-p": "ASH-P",
    "ash-s": "ASH-S",
    "dice": "DICE",
    "disagreement": "KL disagreement",
    "energy": "Energy",
    "ensemble": "Deep ensemble",
    "entropy": "Entropy",
    "fdbd": "fDBD",
    "feature-norm": "Feature norm",
    "gen": "GEN",
    "ghost": "GHOST",
    "gradnorm": "GradNorm",
    "kl-matching": "KL-Matching",
    "knn": "KNN",
    "mahalanobis": "Mahalanobis",
    "mahalanobis++": "Mahalanobis++",
    "max-logit": "MaxLogit",
    "member-max": "Member maximum",
    "msp": "MSP",
    "nci": "NCI",
    "nnguide": "NNGuide",
    "odin": "ODIN",
    "openmax": "OpenMax",
    "plda": "PLDA",
    "postmax": "PostMax",
    "react": "ReAct",
    "relative-mahalanobis": "RMD",
    "relative-mahalanobis++": "RMD++",
    "scale": "SCALE",
    "she": "SHE",
    "vim": "ViM",
}
METHOD_NAMES = {
    "comatch": "CoMatch",
    "dac": "DAC",
    "fixmatch": "FixMatch",
    "ggr": "GGR",
    "hierarchy-adversarial": "Hierarchy-adversarial",
    "hierarchy-supportive": "Hierarchy-supportive",
    "iomatch": "IOMatch",
    "k-means": "k-means",
    "mixmatch": "MixMatch",
    "mtc": "MTC",
    "nscl": "NSCL",
    "openmatch": "OpenMatch",
    "probe": "Frozen probe",
    "safe-student": "Safe-Student",
    "semi-supervised-k-means": "Semi-supervised k-means",
    "simgcd": "SimGCD",
    "simmatch": "SimMatch",
    "softmatch": "SoftMatch",
    "spectral": "Spectral, novel only",
    "spectral-all": "Spectral, all images",
    "standard": "Standard",
    "supervised": "Supervised",
    "uagreg": "UAGreg",
}


def format_rule_name(spec: str) -> str:
    """Convert `knn:k=5` to `KNN (k=5)`. A rule of the user's own loses its module's name."""
    parts = spec.split(":")
    name = [part for part in parts if "=" not in part or part is parts[0]][-1]
    settings = [part for part in parts[1:] if "=" in part]
    published_name = RULE_NAMES.get(name, name)
    return f"{published_name} ({', '.join(settings)})" if settings else published_name


def format_method_name(method: str, base: str | None) -> str:
    """Return a method's name, which follows its base's if it has one, as in `IOMatch + GGR`."""
    return " + ".join(METHOD_NAMES.get(name, name) for name in (base, method) if name)
