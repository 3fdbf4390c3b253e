"""Corpora, labelled texts, vocabularies and word vectors."""
