"""What a reader sees of a study: one document, which the terminal, the page and the exports each render.

`gather` turns a finished study into `ReportData`, which the output folder keeps. From that alone, `contents` makes the
document out of the blocks of `document`. `page` renders it as HTML, and `markup` as plain text, Markdown and LaTeX.
"""
