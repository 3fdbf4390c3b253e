"""Only a process that `sampan.compat` has put this folder on the path of can import this."""

from sampan.compat.runner import answer_import

answer_import(__name__)
