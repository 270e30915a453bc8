"""Add the repository's pages outside `docs/` to the manual, and generate the API reference's pages."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

REPOSITORY = Path(__file__).parents[1]
OUTSIDE_PATTERNS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "CITATION.cff", "LICENSE", "examples/*.*")
TABLES_PAGE = "leaderboards/TABLES.md"
REFERENCE_PACKAGES = (
    *("splits", "metrics", "scores", "evaluation", "inference", "report"),
    *("methods", "training", "tuning", "analysis", "leaderboard", "sweep", "errors"),
)


def on_config(config: MkDocsConfig) -> None:
    """List the reference's pages in the navigation."""
    config.nav.append({"API reference": [f"reference/{name}.md" for name in REFERENCE_PACKAGES]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the outside files under their paths in the repository, and a page for each package."""
    for pattern in (*OUTSIDE_PATTERNS, TABLES_PAGE):
        for path in REPOSITORY.glob(pattern):
            files.append(File.generated(config, path.relative_to(REPOSITORY).as_posix(), abs_src_path=str(path)))
    for name in REFERENCE_PACKAGES:
        content = f"# osrbench.{name}\n\n::: osrbench.{name}\n"
        files.append(File.generated(config, f"reference/{name}.md", content=content))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Rewrite the links into and out of `docs/`, which is the manual's root."""
    parent_prefix = "../" * page.file.src_uri.count("/")
    markdown = markdown.replace("](docs/", "](").replace(f"]({parent_prefix}../", f"]({parent_prefix}")
    return markdown.replace("<details>", "<details markdown>")
