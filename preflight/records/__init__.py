"""The frozen records that everything else passes around. They import nothing else of ours."""
